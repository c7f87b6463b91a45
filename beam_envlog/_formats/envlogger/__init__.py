"""EnvLogger's log folders. Private."""
