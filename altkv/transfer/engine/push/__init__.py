"""How decode gets a request's ticket when a router sends both requests at once.

Prefill lists its requests in a directory, and decode looks each one up there. The answer is the
ticket that prefill's response would have carried, and it comes once prefill has started on the
request. So decode holds no blocks for a request that prefill has only queued.
"""
