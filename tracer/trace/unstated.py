"""What torch's schemas and tags leave unsaid, by ATen's names. tests/operators sweeps torch's samples against it."""

from __future__ import annotations


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Which operators there are.

_BINARY = {name: name for name in "add sub mul div pow matmul".split()} | {
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
SPECIAL_METHODS = {
    **{f"__{method}__": name for method, name in _BINARY.items()},
    **{f"__r{method}__": name for method, name in _BINARY.items()},
    **{f"__i{method}__": f"{name}_" for method, name in _BINARY.items()},
    **{f"__{name}__": name for name in "eq ne lt le gt ge".split()},
    "__rmatmul__": "__rmatmul__",  # The order of its operands decides the sizes.
    "__invert__": "bitwise_not",
}
SIZE_READS = names("__len__ is_contiguous nbytes nelement numel shape size storage_offset stride")
VALUE_READS = names("""
    __bool__ __complex__ __contains__ __float__ __index__ __int__ _local_scalar_dense allclose equal is_nonzero item
    tolist
""")
READS = (SIZE_READS | VALUE_READS) | names("""
    can_cast dense_dim dim element_size get_device is_coalesced is_complex is_conj is_floating_point is_inference
    is_neg is_same_size is_signed ndimension promote_types q_per_channel_axis q_scale q_zero_point qscheme result_type
    sparse_dim sym_numel sym_size sym_storage_offset sym_stride
""")
ASSERTIONS = names("_assert_async _assert_scalar _assert_tensor_metadata _linalg_check_errors")
# The result is the argument itself if it has the right dtype and device, whatever its sizes.
CASTS = names("""
    as_tensor bfloat16 bool byte cdouble cfloat chalf char cpu cuda double float half int long short to type type_as xpu
""")
VIEW_ATTRIBUTES = names("H T data imag mH mT real")
# Written by hand in torch's Python bindings.
WITHOUT_SCHEMA = (CASTS - {"to", "type_as", "chalf"}) | names("""
    __bool__ __complex__ __contains__ __float__ __getitem__ __index__ __int__ __len__ __reversed__ __rmatmul__
    __setitem__ element_size ndimension nelement new new_tensor tensor tolist
""")
PYTHON_METHODS = names("istft lu norm split stft unflatten unique unique_consecutive")
FORWARDERS = names("meshgrid sigmoid tanh")  # Python functions that leave `__torch_function__` to what they call.
# They call the user's Python, reach files, autograd's state or an allocator's, or write what no schema mentions.
OUTSIDE_EFFECTS = names("""
    _add_batch_dim _copy_from _copy_from_and_resize _cudnn_init_dropout_state _cudnn_rnn _cudnn_rnn_flatten_weight
    _fw_primal _lazy_clone _make_dual _remove_batch_dim _saturate_weight_to_fp16 _unpack_dual
    fbgemm_pack_gemm_matrix_fp16 from_file get_gradients record_stream retain_grad set_data
    triplet_margin_with_distance_loss
""")
# Private operators that torch's own modules call, and whose schemas are true.
_DESCRIBED = names("""
    _addmm_activation _int_mm _local_scalar_dense _native_multi_head_attention _safe_softmax
    _scaled_dot_product_flash_attention_for_cpu _transformer_encoder_layer_fwd _unsafe_view _weight_norm
""")
_SPECIALISED = ("sparse", "nested", "mkldnn", "cudnn", "miopen", "fbgemm", "q_per_", "quantized_")


def is_described(name: str) -> bool:
    """Whether to trust a schema on the results. Those of private operators, and of other layouts, leave things out."""
    is_private = name.startswith("_") and not name.startswith(("__", "_foreach_"))
    return name in _DESCRIBED or not (is_private or "." in name or any(word in name for word in _SPECIALISED))


# They take indices, or a mask, under another name.
INDEXING = names("bincount embedding masked_scatter one_hot repeat_interleave searchsorted")

OPTIONAL_FLAGS = names("recompute_scale_factor reduce size_average")  # Parameters that default to None.

# Randomness.

DROPOUTS = names("alpha_dropout dropout dropout1d dropout2d dropout3d feature_alpha_dropout feature_dropout")
PYTHON_DRAWS = DROPOUTS | names("""
    fractional_max_pool2d fractional_max_pool2d_with_indices fractional_max_pool3d fractional_max_pool3d_with_indices
    gumbel_softmax multi_head_attention_forward pca_lowrank svd_lowrank
""")


def is_random_primitive(name: str) -> bool:
    return name.startswith("prims.") and any(word in name for word in ("normal", "uniform", "rand", "seed", "rng"))


# Memory.

# Their results may be, or be views of, their arguments or each other, though no schema says so.
ALIASING = (CASTS | DROPOUTS) | names("""
    __getitem__ __reversed__ _unsafe_view atleast_1d atleast_2d atleast_3d broadcast_tensors cartesian_prod
    channel_shuffle conj_physical data dequantize diff einsum flatten_dense_tensors histogramdd lift local_response_norm
    meshgrid native_channel_shuffle new nonzero nonzero_numpy sum_to_size to_dense unflatten_dense_tensors
    unravel_index unsafe_chunk unsafe_split unsafe_split_with_sizes
""")
# Views that are always new objects. Others may return their argument when there is nothing to do.
NEW_VIEWS = names("""
    __getitem__ _unsafe_view alias as_strided broadcast_to chunk data detach diagonal expand expand_as narrow permute
    reshape reshape_as select slice split split_with_sizes squeeze swapaxes swapdims t tensor_split transpose unbind
    unflatten unfold unsqueeze view view_as view_as_complex view_as_real
""")
RESHAPING = names("""
    _resize_output_ addbmm_ prims.resize requires_grad_ resize_as_sparse_ sparse_resize_ sparse_resize_and_clear_
""")
# They return, or read, memory that nothing has written.
UNINITIALISED = names("""
    empty empty_like empty_permuted empty_quantized empty_strided linalg_lstsq new new_empty new_empty_strided resize
    resize_as
""")

# Sizes.

# At some sizes their result is a constant, and so has no history.
CONSTANT_AT_SOME_SIZES = names("cumulative_trapezoid linalg_cond linalg_vander trapezoid trapz vander")
# With weights but nothing to count, the result holds integers.
DTYPE_FOLLOWS_SIZES = names("bincount")
# They multiply matrices at some sizes, which autocast does in half precision, and elements at others.
PRODUCTS_BY_SIZE = names("""
    cdist chain_matmul corrcoef cov einsum inner linalg_matrix_power linalg_multi_dot matrix_power tensordot
""")
# Mostly other names for operators that have the tag.
POINTWISE = names("""
    absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh complex divide fix floor_divide greater greater_equal
    hardswish isclose isreal less less_equal log_sigmoid multiply negative not_equal polar softsign special_digamma
    special_erf special_erfc special_erfinv special_exp2 special_expit special_expm1 special_gammainc special_gammaincc
    special_gammaln special_i0 special_log1p special_logit special_multigammaln special_ndtr special_polygamma
    special_psi special_round special_sinc special_xlogy subtract tanhshrink
""")
FACTORIES = names("arange empty eye full linspace ones tensor zeros")
DATA_DEPENDENT_SIZES = names("""
    ccol_indices coalesce col_indices crow_indices histogramdd indices new nonzero_numpy row_indices tensor_split unique
    values
""")
RANK_FOLLOWS_SIZES = names(
    "addmv corrcoef cov histogramdd linalg_lstsq linalg_solve linalg_solve_ex new squeeze squeeze_"
)
RANK_PARAMETERS = names("dims end_dim ind keepdim r start_dim")
# Torch's argument parser takes NumPy's names too, and calls a schema's `self` the input.
USUAL_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "x2": "other"}
USUAL_KEYWORDS |= dict.fromkeys(("self", "x", "a", "x1"), "input")
