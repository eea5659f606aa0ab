def write_note(text: str) -> dict:
    """Add a line to notes.txt."""
    with open("notes.txt", "a", encoding="utf-8") as notes:
        notes.write(text + "\n")
    return {"written": text}
