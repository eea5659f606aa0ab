-- Until then no state is saved and no work queued, so that a rollback's check can catch up with the workers.
ALTER TABLE agents ADD COLUMN saves_wait_until {real} NOT NULL DEFAULT 0;
