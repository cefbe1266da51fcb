"""The statistics of anyone's record files, by the summaries that a build uses."""

from recordmill.loaders.foreign import ForeignFiles
from recordmill.schemas.features import Feature
from recordmill.schemas.statistics import SplitStatistics
from recordmill.transforms.records.features import to_values
from recordmill.transforms.stats.collector import FeatureSummary, sketch_capacity


def file_statistics(files: ForeignFiles) -> SplitStatistics:
    infos, stepped = files.manifest.all_features, files.manifest.feature_lists
    features = {name: Feature(type=info.type, shape=info.shape) for name, info in infos.items()}
    capacity = sketch_capacity(len(features))
    summaries = {
        name: FeatureSummary(feature, name in stepped, capacity, lists_categories=False)
        for name, feature in features.items()
    }
    for number, batch in enumerate(files.batches()):
        for name, column in zip(files.names, batch.columns, strict=True):
            values = to_values(name, column, features[name], stepped=name in stepped)
            summaries[name].add(values, len(batch), defaulted=0, seed=number)
    described = {name: summary.describe() for name, summary in summaries.items()}
    return SplitStatistics(records=len(files), source_rows=len(files), features=described)
