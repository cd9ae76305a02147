"""Frozen, hashable descriptions of calls. Everything else imports these; they import nothing of ours."""
