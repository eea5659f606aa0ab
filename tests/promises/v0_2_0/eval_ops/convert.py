# convert.py, beside the manifest
def down(state):
    if "finished" in state:
        return {"done": len(state["finished"])}
    return None  # can't be converted
