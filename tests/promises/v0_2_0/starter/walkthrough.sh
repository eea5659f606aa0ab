backstay init --ship                              # r1 is active, with its eval gate waived
backstay eval run r1 -- python note_agent.py      # now it is known-good, so a rollback can return to it

echo "Write three notes for each request." > system.md
backstay release create --reason "more notes"     # r2, a candidate
backstay eval run r2 -- python note_agent.py
backstay promote r2
python note_agent.py                              # runs under r2, and writes a note

backstay rollback --reason "too many notes"
python note_agent.py                              # runs under r1, with r1's prompt
backstay compensate --release r2 --yes            # write_note has no compensator, so its effect becomes an open item
backstay report r2
