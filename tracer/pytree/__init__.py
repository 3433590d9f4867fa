"""Trees of containers: a drop-in for `torch.utils._pytree` that is faster, and safe on cycles. See docs/trees.md."""

from typing import Any

from tracer.pytree.equal import tree_equal
from tracer.pytree.flatten import (
    arg_tree_leaves,
    tree_flatten,
    tree_flatten_one_level,
    tree_is_leaf,
    tree_iter,
    tree_leaves,
    tree_structure,
    tree_unflatten,
)
from tracer.pytree.keys import KeyEntry, KeyPath, key_get, keystr
from tracer.pytree.limits import TreeLimitError
from tracer.pytree.maps import (
    map_only,
    tree_all,
    tree_all_only,
    tree_any,
    tree_any_only,
    tree_map,
    tree_map_,
    tree_map_only,
    tree_map_only_,
    tree_reduce,
)
from tracer.pytree.nodes import BUILTIN_TYPES, STANDARD_DICT_TYPES, GetAttrKey, MappingKey, Reference, SequenceKey
from tracer.pytree.paths import (
    flatten_keys,
    tree_flatten_with_path,
    tree_leaves_with_path,
    tree_map_with_path,
    unflatten_keys,
)
from tracer.pytree.registration import (
    SUPPORTED_NODES,
    FlattenFn,
    FlattenWithKeysFn,
    FromDumpableContextFn,
    ToDumpableContextFn,
    UnflattenFn,
    register_constant,
    register_dataclass,
    register_model_output,
    register_namedtuple,
    register_opaque,
    register_pytree_node,
    register_pytree_node_class,
)
from tracer.pytree.registry import is_constant_class, unregister
from tracer.pytree.reshape import broadcast_prefix, tree_broadcast_prefix, tree_transpose
from tracer.pytree.serialize import treespec_dumps, treespec_loads
from tracer.pytree.spec import LeafSpec, TreeSpec, treespec_dict, treespec_leaf, treespec_pprint, treespec_tuple
from tracer.torch_private import torch_pytree

PyTree = Context = DumpableContext = Any
PyTreeSpec = TreeSpec
FlattenFunc, UnflattenFunc = FlattenFn, UnflattenFn  # Their names in older versions of torch.

# These do not depend on a registry, so torch's own serve.
ConstantNode = torch_pytree.ConstantNode
structseq = torch_pytree.structseq
is_namedtuple = torch_pytree.is_namedtuple
is_namedtuple_class = torch_pytree.is_namedtuple_class
is_namedtuple_instance = torch_pytree.is_namedtuple_instance
is_structseq = torch_pytree.is_structseq
is_structseq_class = torch_pytree.is_structseq_class
is_structseq_instance = torch_pytree.is_structseq_instance

__all__ = [
    "BUILTIN_TYPES",
    "STANDARD_DICT_TYPES",
    "SUPPORTED_NODES",
    "ConstantNode",
    "Context",
    "DumpableContext",
    "FlattenFn",
    "FlattenFunc",
    "FlattenWithKeysFn",
    "FromDumpableContextFn",
    "GetAttrKey",
    "KeyEntry",
    "KeyPath",
    "LeafSpec",
    "MappingKey",
    "PyTree",
    "PyTreeSpec",
    "Reference",
    "SequenceKey",
    "ToDumpableContextFn",
    "TreeLimitError",
    "TreeSpec",
    "UnflattenFn",
    "UnflattenFunc",
    "arg_tree_leaves",
    "broadcast_prefix",
    "flatten_keys",
    "is_constant_class",
    "is_namedtuple",
    "is_namedtuple_class",
    "is_namedtuple_instance",
    "is_structseq",
    "is_structseq_class",
    "is_structseq_instance",
    "key_get",
    "keystr",
    "map_only",
    "register_constant",
    "register_dataclass",
    "register_model_output",
    "register_namedtuple",
    "register_opaque",
    "register_pytree_node",
    "register_pytree_node_class",
    "structseq",
    "tree_all",
    "tree_all_only",
    "tree_any",
    "tree_any_only",
    "tree_broadcast_prefix",
    "tree_equal",
    "tree_flatten",
    "tree_flatten_one_level",
    "tree_flatten_with_path",
    "tree_is_leaf",
    "tree_iter",
    "tree_leaves",
    "tree_leaves_with_path",
    "tree_map",
    "tree_map_",
    "tree_map_only",
    "tree_map_only_",
    "tree_map_with_path",
    "tree_reduce",
    "tree_structure",
    "tree_transpose",
    "tree_unflatten",
    "treespec_dict",
    "treespec_dumps",
    "treespec_leaf",
    "treespec_loads",
    "treespec_pprint",
    "treespec_tuple",
    "unflatten_keys",
    "unregister",
]
