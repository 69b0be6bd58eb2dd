"""Hopper's instructions that move tiles and order their use. Addresses are in shared memory, but for a tensor map's.

Triton 3.6 has no multicast and no barrier between programs, and takes no address of its own buffers or descriptors.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_ELECTED = "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p "  # one thread of a warp, and always the same
_ONE = gl.constexpr(_ELECTED)


@gluon.jit
def _run(TEXT: gl.constexpr, OPERANDS: gl.constexpr, values: gl.tuple) -> None:
    gl.inline_asm_elementwise(TEXT, "=r," + OPERANDS + "~{memory}", values, gl.int32, is_pure=False, pack=1)


@gluon.jit
def _read(TEXT: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(TEXT, "=r", (), gl.int32, is_pure=True, pack=1)


@gluon.jit
def _is_first() -> gl.tensor:
    """Of four warps' threads. After a branch on this, Triton 3.6's assembler would use no uniform registers."""
    return _read("mov.u32 $0, %tid.x;") % 128 == 0


@gluon.jit
def lane() -> gl.tensor:
    return _read("mov.u32 $0, %laneid;") & 31  # The compiler then knows its range.


@gluon.jit
def dynamic_memory() -> gl.tensor:
    """The address at which Triton puts a kernel's largest buffer."""
    return _read("mov.u32 $0, global_smem;")


@gluon.jit
def trap_unless_it_holds(address: gl.tensor, word: gl.tensor) -> None:
    """As the first thread sees it."""
    TEXT: gl.constexpr = (
        "{ .reg .pred p; .reg .b32 t; @$3 ld.shared.b32 t, [$1]; setp.ne.and.b32 p, t, $2, $3; @p trap; }"
    )
    _run(TEXT, "r,r,b,", (address, word, _is_first()))


@gluon.jit
def declare_barriers() -> gl.tensor:
    """Room for 128. Any other size would move the dynamic memory off the alignment that swizzling needs."""
    TEXT: gl.constexpr = "{ .shared .align 1024 .b8 barriers[1024]; mov.u32 $0, barriers; }"
    return gl.inline_asm_elementwise(TEXT, "=r", (), gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def _address_of(kernel: str, parameter: int) -> str:
    return f"{{ .reg .b64 t; mov.b64 t, {kernel}_param_{parameter}; cvta.param.u64 $0, t; }}"


@gluon.jit
def tensor_map(PARAMETER: gl.constexpr, FORM: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(_address_of(FORM.kernel, PARAMETER), "=l", (), gl.int64, is_pure=True, pack=1)


@gluon.jit
def initialise(barrier: gl.tensor, arrivals: gl.tensor) -> None:
    _run("@$3 mbarrier.init.shared::cta.b64 [$1], $2;", "r,r,b,", (barrier, arrivals, _is_first()))


@gluon.jit
def publish_barriers() -> None:
    _run("fence.mbarrier_init.release.cluster;", "", ())


@gluon.jit
def meet_cluster() -> None:
    """Every thread of the cluster must."""
    _run("barrier.cluster.arrive; barrier.cluster.wait;", "", ())


@gluon.jit
def leave_with_cluster() -> None:
    """A program's memory must outlast what the other sends it.

    Triton would go back to its dispatch of warps, whose last word racecheck takes for a race, across three barriers.
    """
    _run("barrier.cluster.arrive; barrier.cluster.wait; exit;", "", ())


@gluon.jit
def wait(barrier: gl.tensor, parity: gl.tensor) -> None:
    TEXT: gl.constexpr = "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra again; }"
    _run(TEXT, "r,r,", (barrier, parity))


@gluon.jit
def arrive(barrier: gl.tensor) -> None:
    """Once for a warp."""
    _run(_ONE + "mbarrier.arrive.shared::cta.b64 _, [$1]; }", "r,", (barrier,))


@gluon.jit
def arrive_in_cluster(barrier: gl.tensor) -> None:
    """Once for a warp, at the barrier of that address in both programs."""
    TEXT: gl.constexpr = (
        "{ .reg .pred p; .reg .b32 t; setp.lt.s32 p, $2, 2; mapa.shared::cluster.u32 t, $1, $2;"
        " @p mbarrier.arrive.shared::cluster.b64 _, [t]; }"
    )
    _run(TEXT, "r,r,", (barrier, lane()))


@gluon.jit
def expect(barrier: gl.tensor, size: gl.tensor) -> None:
    """Arrive, and have the barrier wait for so many bytes as well."""
    _run(_ONE + "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2; }", "r,r,", (barrier, size))


@gluon.constexpr_function
def _of_rank(text: str, rank: int) -> str:
    """For an instruction whose last operands are coordinates, from the fourth on."""
    return text.replace("RANK", f"{rank}d").replace("AT", "{" + ", ".join(f"${4 + i}" for i in range(rank)) + "}")


@gluon.constexpr_function
def _with_coordinates(operands: str, rank: int) -> str:
    return operands + "r," * rank


@gluon.jit
def load(source: gl.tensor, at: gl.tuple, to: gl.tensor, barrier: gl.tensor, MULTICAST: gl.constexpr = False) -> None:
    """A multicast reaches the same address, and the same barrier, in both programs of a cluster."""
    LOAD: gl.constexpr = _ONE + "cp.async.bulk.tensor.RANK.shared::cluster.global.mbarrier::complete_tx::bytes"
    TEXT: gl.constexpr = ".multicast::cluster [$1], [$2, AT], [$3], 3; }" if MULTICAST else " [$1], [$2, AT], [$3]; }"
    _run(_of_rank(LOAD + TEXT, len(at)), _with_coordinates("r,l,r,", len(at)), (to, source, barrier) + at)  # noqa: RUF005


@gluon.jit
def store(target: gl.tensor, at: gl.tuple, address: gl.tensor, wanted: gl.tensor, ADD: gl.constexpr) -> None:
    """Once for four warps."""
    COPY: gl.constexpr = "cp.async.bulk.tensor.RANK.global.shared::cta"
    REDUCE: gl.constexpr = "cp.reduce.async.bulk.tensor.RANK.global.shared::cta.add"
    TEXT: gl.constexpr = "@$3 " + (REDUCE if ADD else COPY) + ".bulk_group [$1, AT], [$2];"
    operands = target, address, wanted & _is_first()
    _run(_of_rank(TEXT, len(at)), _with_coordinates("l,r,b,", len(at)), operands + at)


@gluon.jit
def copy_from_row(
    to: gl.tensor, source: gl.tensor, rows: gl.tensor, which: gl.tensor, pitch: gl.tensor, is_beyond: gl.tensor
) -> None:
    """16 bytes of the row that the `which`-th of eight threads has, or zeros if that is negative."""
    TEXT: gl.constexpr = (
        "{ .reg .pred p; .reg .b32 r; .reg .b64 a; shfl.sync.idx.b32 r, $3, $4, 0x181f, -1; setp.lt.or.s32 p, r, 0, $6;"
        " mad.wide.s32 a, r, $5, $2; cp.async.cg.shared.global.L2::256B [$1], [a], 16, p; }"
    )
    _run(TEXT, "r,l,r,n,n,b,", (to, source.to(gl.int64), rows, which, pitch, is_beyond))


@gluon.jit
def arrive_after_copies(barrier: gl.tensor) -> None:
    """Once for each thread."""
    _run("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1];", "r,", (barrier,))


@gluon.jit
def commit_stores() -> None:
    _run("cp.async.bulk.commit_group;", "", ())


@gluon.jit
def wait_for_stores(PENDING: gl.constexpr) -> None:
    """Until all but so many groups have read their shared memory."""
    _run("cp.async.bulk.wait_group.read $1;", "n,", (PENDING,))


@gluon.jit
def pack(block: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Round an fp32 block, and put neighbours in one word if they fit."""
    if DTYPE.primitive_bitwidth == 16:
        TEXT: gl.constexpr = "cvt.rn." + ("bf16" if gl.bfloat16 == DTYPE else "f16") + "x2.f32 $0, $2, $1;"
        pairs = block.reshape(block.shape[0], block.shape[1] // 2, 2).split()
        block = gl.inline_asm_elementwise(TEXT, "=r,f,f", pairs, gl.int32, is_pure=False, pack=1)
    return block


@gluon.jit
def unpack(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Straight to fp32. The assembler would part 16-bit values where they were packed, and spill them."""
    if DTYPE.primitive_bitwidth == 16:
        BF16: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        FP16: gl.constexpr = "{ .reg .b16 l, h; mov.b32 {l, h}, $2; cvt.f32.f16 $0, l; cvt.f32.f16 $1, h; }"
        TEXT: gl.constexpr = BF16 if gl.bfloat16 == DTYPE else FP16
        low, high = gl.inline_asm_elementwise(TEXT, "=&f,=f,r", (words,), (gl.float32,) * 2, is_pure=False, pack=1)
        words = gl.join(low, high).reshape(words.shape[0], 2 * words.shape[1])
    return words
