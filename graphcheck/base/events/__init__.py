"""What the recorder saw, as plain data. Nothing here holds a tensor, so all of it can outlive the script."""

from typing import TypeAlias

from graphcheck.base.events.backwards import (
    NEGLIGIBLE,
    AllReduce,
    AllReduceOutcome,
    Backward,
    BackwardEnd,
    FirstNonFinite,
    GradAccumulated,
    GradientHandedOn,
    Graph,
    GraphNode,
    InplaceLayer,
    Layer,
    ManualSync,
    SavedVia,
    Scope,
    StaleRead,
    TermsMeasured,
    Write,
)
from graphcheck.base.events.errors import (
    FailedBackward,
    FailedNode,
    FailedRecomputation,
    FailedReduction,
    FailedScaler,
    FreedGraph,
    NanGradient,
    NoGraph,
    Operand,
    RefusedInference,
    RefusedShard,
    RefusedWrite,
    TorchError,
    Unwritable,
)
from graphcheck.base.events.evidence import Evidence, TargetCount, Withdrawn
from graphcheck.base.events.functions import CustomFunction, Mismatch, WrongGradient
from graphcheck.base.events.losses import (
    CutValue,
    Distance,
    GraphCut,
    LossParts,
    LossReason,
    LostGradient,
    Term,
    TermGradient,
    TermId,
    UnusedLoss,
)
from graphcheck.base.events.models import (
    MODEL_TESTS,
    FutureRead,
    InputLost,
    ModelFact,
    ModelOp,
    ModelTest,
    ModelTested,
    PaddingRead,
    SamplesJoined,
    TargetsOffset,
)
from graphcheck.base.events.parameters import (
    Leaf,
    Leaves,
    Module,
    NewOptimizer,
    Optimizer,
    ParameterInfo,
    ParameterList,
    all_of,
)
from graphcheck.base.events.places import PACKAGE_FOLDER, Site, Span
from graphcheck.base.events.ranks import (
    SAMPLED,
    Batch,
    Change,
    Collective,
    Collectives,
    Digest,
    Exchange,
    GatherGradient,
    Group,
    RankState,
    RankStatus,
    RateStep,
    RepeatedOrder,
    Replica,
    ReplicasChanged,
    RoundBegun,
)
from graphcheck.base.events.run import (
    GraphKeeper,
    GrowthCount,
    InnerCall,
    InternalError,
    Jump,
    LargeGraph,
    Observed,
    RunNote,
    ThreadCrash,
)
from graphcheck.base.events.steps import (
    Action,
    Clip,
    GradientAccess,
    IneffectiveFlag,
    ManualUpdateReuse,
    MaskedDrift,
    MaskWithdrawn,
    MissedLeaf,
    Rounding,
    Scaler,
    ScalerCall,
    Schedule,
    ScheduleStep,
    Step,
    UnoptimizedCheck,
    WeightCopy,
)
from graphcheck.base.events.vitals import Activity, LossValues, Reference, TermValue, UpdateSizes, WorkDone

__all__ = [
    "MODEL_TESTS",
    "NEGLIGIBLE",
    "PACKAGE_FOLDER",
    "SAMPLED",
    "Action",
    "Activity",
    "AllReduce",
    "AllReduceOutcome",
    "Backward",
    "BackwardEnd",
    "Batch",
    "Change",
    "Clip",
    "Collective",
    "Collectives",
    "CustomFunction",
    "CutValue",
    "Digest",
    "Distance",
    "Event",
    "Evidence",
    "Exchange",
    "FailedBackward",
    "FailedNode",
    "FailedRecomputation",
    "FailedReduction",
    "FailedScaler",
    "FirstNonFinite",
    "FreedGraph",
    "FutureRead",
    "GatherGradient",
    "GradAccumulated",
    "GradientAccess",
    "GradientHandedOn",
    "Graph",
    "GraphCut",
    "GraphKeeper",
    "GraphNode",
    "Group",
    "GrowthCount",
    "IneffectiveFlag",
    "InnerCall",
    "InplaceLayer",
    "InputLost",
    "InternalError",
    "Jump",
    "LargeGraph",
    "Layer",
    "Leaf",
    "Leaves",
    "LossParts",
    "LossReason",
    "LossValues",
    "LostGradient",
    "ManualSync",
    "ManualUpdateReuse",
    "MaskWithdrawn",
    "MaskedDrift",
    "Mismatch",
    "MissedLeaf",
    "ModelFact",
    "ModelOp",
    "ModelTest",
    "ModelTested",
    "Module",
    "NanGradient",
    "NewOptimizer",
    "NoGraph",
    "Observed",
    "Operand",
    "Optimizer",
    "PaddingRead",
    "ParameterInfo",
    "ParameterList",
    "RankState",
    "RankStatus",
    "RateStep",
    "Reference",
    "RefusedInference",
    "RefusedShard",
    "RefusedWrite",
    "RepeatedOrder",
    "Replica",
    "ReplicasChanged",
    "RoundBegun",
    "Rounding",
    "RunNote",
    "SamplesJoined",
    "SavedVia",
    "Scaler",
    "ScalerCall",
    "Schedule",
    "ScheduleStep",
    "Scope",
    "Site",
    "Span",
    "StaleRead",
    "Step",
    "TargetCount",
    "TargetsOffset",
    "Term",
    "TermGradient",
    "TermId",
    "TermValue",
    "TermsMeasured",
    "ThreadCrash",
    "TorchError",
    "UnoptimizedCheck",
    "UnusedLoss",
    "Unwritable",
    "UpdateSizes",
    "WeightCopy",
    "Withdrawn",
    "WorkDone",
    "Write",
    "WrongGradient",
    "all_of",
]

Event: TypeAlias = (
    Backward
    | TermsMeasured
    | LossValues
    | UpdateSizes
    | WorkDone
    | GradientHandedOn
    | ParameterList
    | GradAccumulated
    | BackwardEnd
    | GradientAccess
    | NewOptimizer
    | Step
    | Clip
    | ScalerCall
    | ScheduleStep
    | AllReduce
    | ManualSync
    | RoundBegun
    | ReplicasChanged
    | Exchange
    | GatherGradient
    | RateStep
    | Batch
    | RepeatedOrder
    | WeightCopy
    | ManualUpdateReuse
    | MaskedDrift
    | MaskWithdrawn
    | MissedLeaf
    | IneffectiveFlag
    | ThreadCrash
    | InnerCall
    | Jump
    | UnoptimizedCheck
    | GrowthCount
    | TorchError
    | RunNote
    | Observed
    | Evidence
    | Withdrawn
    | TargetCount
    | WrongGradient
    | LargeGraph
    | ModelTested
    | InternalError
)
