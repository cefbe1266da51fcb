"""Install the four top-level folders under the `recordmill` namespace."""

from setuptools import find_packages, setup

FOLDERS = ("schemas", "transforms", "pipeline", "loaders")

setup(
    package_dir={f"recordmill.{folder}": folder for folder in FOLDERS},
    packages=[
        f"recordmill.{name}"
        for name in find_packages(include=[pattern for folder in FOLDERS for pattern in (folder, f"{folder}.*")])
    ],
    package_data={"": ["py.typed", "*.css"]},
)
