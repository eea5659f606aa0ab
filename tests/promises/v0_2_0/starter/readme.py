import backstay

agent = backstay.connect()  # finds backstay.yaml; SQLite beside it, unless BACKSTAY_URL says otherwise

with agent.run("ticket-102", again="replay") as run:
    # Prompts, model and settings come from the release, so they roll back with no deploy.
    print(run.release.id, run.release.model.id, run.release.prompts["system"])
    # Checked against the live release, and on disk before it leaves. Run this twice: the note is written once.
    receipt = run.call("write_note", {"text": "Refund approved."})
    run.save({"receipt": receipt})
