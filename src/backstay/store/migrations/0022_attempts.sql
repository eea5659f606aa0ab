-- Attempts that had not returned when the effect was resent: a JSON object of their tokens and workers.
ALTER TABLE intents ADD COLUMN overtaken TEXT;
