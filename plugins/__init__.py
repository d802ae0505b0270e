"""armpipe's own operators, one folder a plugin. They use `armpipe.api` alone."""
