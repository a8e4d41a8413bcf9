import json
import subprocess
import sys

import pytest
import torch
from expecttest import assert_expected_inline
from triton_harness import needs_triton
from typer.testing import CliRunner

from primrefs import compiler, refs
from primrefs.refs import registry
from primrefs.tools import ops
from primrefs.tools.cli import app


def invoke(line, *more):
    return CliRunner().invoke(app, [*line.split(), *map(str, more)], env={"COLUMNS": "400"})


def audit(line, folder):
    result = invoke(f"check {line} --json", folder / "audit.json")
    cells = json.loads((folder / "audit.json").read_text())["cells"]
    return result.exit_code, {(x["op"], x["dtype"]): x["verdict"] for x in cells}


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "users_kernels.py").write_text(
        "def total(x): return x.sum(-1)\n"
        "def loud(x): raise ValueError('<script>[/bold]')\n"
        "def spectrum(x): return x.svd()\n"
        "def weighted(x, w, scale=1): return (x * w).sum(-1) * scale\n"
        "def nothing(x): return ()\n"
        "def exiting(x): raise SystemExit(0)\n"
    )
    (tmp_path / "exiting.py").write_text("import sys; sys.exit(0)")
    (tmp_path / "unfinished.py").write_text("def total(x) return")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return "users_kernels"


@pytest.mark.parametrize(
    ("op", "dtype"),
    [("linalg.vector_norm", "float32"), ("logsumexp", "float16"), ("mode", "float32")],
)
def test_faults_of_eager_are_rediscovered_and_are_not_ours(op, dtype, tmp_path, portable):
    options = f"--op {op} --dtype {dtype}"
    if "norm" not in op or torch.__version__ < "2.15":  # by 2.16, eager's norm no longer drifts
        assert audit(f"eager {options}", tmp_path) == (1, {(op, dtype): "wrong"})
    assert audit(f"refs {options} --strict", tmp_path) == (0, {(op, dtype): "ok"})


def test_the_backend_is_audited(tmp_path):
    verdicts = {("amin", "uint8"): "ok", ("var", "uint8"): "undefined"}
    assert audit("primrefs --op amin --op var --dtype uint8", tmp_path) == (0, verdicts)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["refs", "primrefs"])
def test_nothing_is_found_in_any_op_of_ours(target):
    result = invoke(f"check {target} --strict")
    assert result.exit_code == 0, result.output


def test_every_reduction_has_a_row_that_runs(monkeypatch):
    new = registry.Ref("numpy.spread", lambda a, axis: refs.numpy.ptp(a, axis), ())
    monkeypatch.setitem(registry.REFS, new.name, new)
    assert {"sum", "linalg.vector_norm", "layer_norm", new.name} <= set(ops.reductions())
    for op in map(ops.Op, ops.reductions()):
        dtype = ops.dtype_of("int32" if "bitwise" in op.name else "float32")
        inputs = ops.metas_of(["4,6"], op.arity, dtype, "cpu", symbolic=False)
        assert compiler.trace(op.reference, *inputs).nodes


def test_a_users_function(module):
    assert invoke(f"check {module}:total --reference sum").exit_code == 0
    wrong = invoke(f"check {module}:total --reference mean")
    assert wrong.exit_code == 1 and "the right value is" in wrong.output


def test_a_lone_shape_serves_each_argument_of_a_users_function(module):
    assert invoke(f"infer {module}:weighted --shape B,T").output.count("input ") == 2


def test_an_op_that_is_passed_over_says_why():
    result = invoke("check eager --op sum --op var --arg correction=0 --dtype float32")
    assert "sum was not checked" in result.output and "'correction'" in result.output


def test_a_report_that_cannot_be_written(tmp_path):
    (link := tmp_path / "audit.json").symlink_to(tmp_path / "absent" / "audit.json")
    result = invoke("check eager --op any --dtype bool --json", link)
    assert result.exit_code == 2 and "cannot write" in result.output


def test_a_users_text_stays_text(module, tmp_path):
    result = invoke(f"check {module}:loud --reference {module}:total --html page.html")
    assert result.exit_code == 1 and "<script>[/bold]" in result.output
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "http" not in page


def test_infer():
    result = invoke("infer topk --shape B,T,8 --dim 1 --arg k=5 --dtype int8")
    assert_expected_inline(
        result.output,
        """\
input    int8[B, T, 8]
output   int8[B, 5, 8]
output   int64[B, 5, 8]
requires 5 <= T
""",
    )
    refused = invoke("infer amax --shape B,0")
    assert refused.exit_code == 1 and "IndexError: amax()" in refused.output


@pytest.mark.parametrize("op", ["softmax", "cumsum"])
@pytest.mark.parametrize(("device", "code"), [("cpu", "#include"), ("cuda", "@triton.jit")])
def test_explain(op, device, code):
    result = invoke(f"explain {op} --device {device}")
    assert result.exit_code == 0
    assert all(text in result.output for text in ("= prims.", "goes to our kernel", code))


@needs_triton
@pytest.mark.parametrize(("op", "prims"), [("softmax", ["reduce", "map"]), ("median", ["kth"])])
def test_explain_prints_kernel_costs_in_launch_order(op, prims):
    line = f"explain {op} --shape 4096,256 --device cuda"
    kernels = json.loads(invoke(f"{line} --json").stdout)["kernels"]
    assert [x["prim"] for x in kernels if x["prim"] in prims] == prims
    text = invoke(line).output
    for kernel in kernels:
        assert kernel["instructions_per_byte"] > 0 and 0 < kernel["registers"] <= 255
        assert f"{kernel['instructions_per_byte']} instructions per byte" in text


def test_explain_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    text = invoke("explain cumsum --device cuda").output
    assert "@triton.jit" in text and "instructions per byte" not in text
    result = invoke("explain cumsum --device cuda --json")
    assert result.exit_code == 2 and "could not import Triton" in result.output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check nothing", "no target 'nothing'"),
        ("check eager --op sums", "no op 'sums'"),
        ("check eager --op numpy.ptp", "torch has no numpy.ptp"),
        ("check eager --dtype half16", "no dtype 'half16'"),
        ("check eager --op sum --shape B,T", "cannot read the shape"),
        ("check eager --device abacus", "cannot use the device"),
        ("check eager --json absent/audit.json", "make the folder"),
        ("check users_kernels:total", "--reference"),
        ("check users_kernels:absent --reference sum", "cannot import"),
        (
            "check users_kernels:total --reference users_kernels:spectrum",
            "svd cannot be decomposed",
        ),
        ("check unfinished:total --reference sum", "SyntaxError"),
        ("check users_kernels:total --reference users_kernels:nothing", "returns no tensor"),
        ("infer sum --arg keepdim", "name=value"),
        ("explain sum --json", "requires --device cuda"),
        ("bench matrix", "but got matrix"),
        ("bench large --device cuda", "but got large"),
        ("bench --sweep", "require --device cuda"),
        ("bench --json absent/bench.json", "absent is not a directory"),
        ("bench --device cuda --filter (", "unterminated subpattern"),
        ("bench models --device cuda --op var", "no case matches"),
    ],
)
def test_bad_usage(line, message, module):
    result = invoke(line)
    assert result.exit_code == 2 and message in result.output


def test_it_runs_as_a_module():
    command = [sys.executable, "-m", "primrefs.tools", "infer", "amax"]
    assert "T >= 1" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("line", "exit_code"),
    [
        ("check users_kernels:exiting --reference sum", 1),
        ("check users_kernels:total --reference users_kernels:exiting", 2),
        ("check exiting:total --reference sum", 2),
        ("explain users_kernels:exiting", 1),
        ("infer users_kernels:exiting", 1),
    ],
)
def test_user_code_that_exits_is_a_failure(module, line, exit_code):
    result = invoke(line)
    assert result.exit_code == exit_code
    assert "SystemExit" in result.output


@pytest.mark.parametrize(
    "line",
    [
        "check refs --op sum --shape 1000000,1000000",
        f"check refs --op sum --shape 0,{2**64}",
        f"explain sum --shape {2**32},{2**32}",
        f"infer sum --shape B,{'9' * 5000}",
    ],
    ids=lambda line: line[:40],
)
def test_an_oversized_shape_is_a_usage_error(line):
    result = invoke(line)
    assert result.exit_code == 2
    assert "too large" in result.output
