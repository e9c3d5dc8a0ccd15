"""TensorFlow's ops, by what they do to positions. An op that is in no list here keeps none."""

# Each element of the result comes from the same element of each operand.
ELEMENTWISE = frozenset(
    """
    Abs Acos Acosh Add AddN AddV2 AdjustContrastv2 AdjustHue AdjustSaturation Angle Asin Asinh Atan
    Atan2 Atanh BiasAdd BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil CheckNumerics
    CheckNumericsV2 ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu
    EnsureShape Equal Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars
    FakeQuantWithMinMaxVarsPerChannel Floor FloorDiv FloorMod FusedBatchNorm FusedBatchNormV2
    FusedBatchNormV3 Greater GreaterEqual HSVToRGB Identity Imag Inv IsFinite IsInf IsNan LeakyRelu
    LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr LookupTableFindV2
    MatrixBandPart Maximum Minimum Mod Mul MulNoNan Neg NotEqual Pow PreventGradient
    QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4 RGBToHSV Real RealDiv
    Reciprocal Relu Relu6 RightShift Rint Round Rsqrt Select SelectV2 Selu Sigmoid Sign Sin Sinh
    Snapshot Softplus Softsign Sqrt Square SquaredDifference StopGradient Sub Tan Tanh TruncateDiv
    TruncateMod Xdivy Xlog1py Xlogy
    """.split()  # noqa: SIM905
)
# Each element stays where it is, but depends on the others along the last axis.
NORMALISERS = frozenset({"LRN", "LogSoftmax", "Softmax"})
# Each element stays where it is, like a recurrent step.
RUNNING_TOTALS = frozenset({"Cumprod", "Cumsum", "CumulativeLogsumexp"})
# These replace their last axis, and keep the others.
ALONG_LAST_AXIS = frozenset({"FFT", "IFFT", "IRFFT", "RFFT", "TopKV2"})

TRANSPOSED_CONVOLUTIONS = frozenset({"Conv2DBackpropInput", "Conv3DBackpropInputV2"})
CONVOLUTIONS = TRANSPOSED_CONVOLUTIONS | {"Conv2D", "Conv3D", "DepthwiseConv2dNative"}
POOLS = frozenset({"AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D", "MaxPoolWithArgmax"})
PATCH_EXTRACTORS = frozenset({"ExtractImagePatches", "ExtractVolumePatches"})
RESIZES = frozenset(
    {"ResizeArea", "ResizeBicubic", "ResizeBilinear", "ResizeNearestNeighbor", "ScaleAndTranslate"}
)
PADS = frozenset({"MirrorPad", "Pad", "PadV2"})
PRODUCTS = frozenset({"MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"})
REDUCTIONS = frozenset(
    {"All", "Any", "ArgMax", "ArgMin", "EuclideanNorm", "Max", "Mean", "Min", "Prod", "Sum"}
)
CONDITIONALS = frozenset({"If", "StatelessIf"})
LOOPS = frozenset({"StatelessWhile", "While"})

# These keep every element, and change at most its type or its index.
RESHAPES = frozenset(
    {"Cast", "EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze", "Transpose"}
)
# These move, copy or pool values without computing features.
PASSIVE = (
    RESHAPES
    | REDUCTIONS
    | POOLS
    | PADS
    | RESIZES
    | {
        "BroadcastTo",
        "DepthToSpace",
        "Pack",
        "ReverseV2",
        "Slice",
        "Split",
        "SplitV",
        "StridedSlice",
        "Tile",
        "Unpack",
    }
)
# These mix channels through weights.
WEIGHTED = CONVOLUTIONS | PRODUCTS | LOOPS | {"Einsum"}
