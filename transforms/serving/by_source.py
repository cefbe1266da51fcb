from recordmill.transforms.serving.transformer import Served as Served, serve_by_source as serve_by_source  # noqa
