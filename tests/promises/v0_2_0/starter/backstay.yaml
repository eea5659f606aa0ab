# Everything here ships, and rolls back, as one release.
# A tool is a write unless it says `effect: read`. Give a write `reconcile` and `compensate` to settle and undo it.
agent: notes
model:
  id: anthropic/claude-sonnet-4-6
sampling:
  temperature: 0.2
  max_tokens: 1024
prompts:
  system: system.md
tools:
  write_note:
    python: note_tools:write_note
