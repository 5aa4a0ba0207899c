"""Every read or change of vLLM's internals. The rest of the plugin sees altkv's own values.

Importing this package or `version` does not import vLLM. The other modules do, so call
`version.check_version` before importing them.
"""
