"""SQL, dialects, migrations and shared commits."""
