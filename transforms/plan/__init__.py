"""From a spec to what a build will do, checked before any work starts."""
