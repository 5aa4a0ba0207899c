"""All that depends on SGLang's internals. Nothing else in the plugin imports SGLang."""
