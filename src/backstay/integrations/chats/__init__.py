"""What the adapters of agent frameworks share."""
