import uuid

import backstay

agent = backstay.connect()

with agent.run(f"hello-{uuid.uuid4()}") as run:
    # Give these to your model, and make the calls that it asks for through run.call.
    print(run.release.id, run.release.model.id, run.release.prompts["system"])
    print(run.call("write_note", {"text": "My first fenced call."}))
