"""Running a build's phases: on local threads, on another Beam runner, or on Dask."""
