"""Rules: functions from evidence to a finding."""
