"""What every other part stands on: specs, settings, seeding, devices and errors."""
