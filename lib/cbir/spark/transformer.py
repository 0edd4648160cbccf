"""`describe` as a stage of a `pyspark.ml` Pipeline."""

from pyspark.ml import Transformer
from pyspark.ml.functions import array_to_vector
from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.param.shared import HasInputCol, HasOutputCol
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import DataFrame

from cbir.features import DEFAULT_FEATURES
from cbir.spark.columns import convert_non_null
from cbir.spark.frames import describe


def _create_string_param(name: str, description: str) -> Param[str]:
    return Param(Params._dummy(), name, description, TypeConverters.toString)


class Describer(
    Transformer,
    HasInputCol,
    HasOutputCol,
    DefaultParamsReadable["Describer"],
    DefaultParamsWritable,
):
    """Turns a column of paths or image bytes into MLlib vectors of raw descriptors."""

    features = _create_string_param("features", "the descriptors, as for `cbir index --features`")
    reasonCol = _create_string_param(
        "reasonCol", "the column that says why an image has a null vector"
    )

    def __init__(
        self,
        *,
        inputCol: str = "path",
        outputCol: str = "features",
        reasonCol: str = "reason",
        features: str = DEFAULT_FEATURES,
    ) -> None:
        super().__init__()
        self._set(inputCol=inputCol, outputCol=outputCol, reasonCol=reasonCol, features=features)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        output, reason = self.getOutputCol(), self.getOrDefault(self.reasonCol)
        features = self.getOrDefault(self.features)
        described = describe(dataset, self.getInputCol(), features, output=output, reason=reason)
        return described.withColumn(output, convert_non_null(output, array_to_vector))
