"""Earliest deadline first, for tenants that share cores and for requests to a language model.

npucc colocate examples/plugins/deadlines.yaml --plugin examples/plugins/earliest_deadline.py
"""

import npucc

policy = npucc.Policy("edf", lambda waiting: waiting.deadline_seconds, preempts=True)
