"""Run by a Python that has ExecuTorch: compile a convolution with it, then read every .pte in the current folder."""

import json
from pathlib import Path

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.exir import to_edge_transform_and_lower
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.runtime import Runtime, Verification
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def their_own():
    model, example = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU()).eval(), (torch.randn(1, 3, 8, 8),)
    spec = EthosUCompileSpec(
        "ethos-u85-256", system_config="Ethos_U85_SYS_DRAM_Mid", memory_mode="Dedicated_Sram_384KB"
    )
    quantiser = EthosUQuantizer(spec).set_global(get_symmetric_quantization_config())
    prepared = prepare_pt2e(torch.export.export(model, example).module(), quantiser)
    prepared(*example)
    program = torch.export.export(convert_pt2e(prepared), example)
    return to_edge_transform_and_lower(program, partitioner=[EthosUPartitioner(spec)]).to_executorch().buffer


def described(path):
    (plan,) = deserialize_pte_binary(path.read_bytes()).program.execution_plan
    method = Runtime.get().load_program(path, verification=Verification.InternalConsistency).metadata("forward")

    def value(index):
        item = plan.values[index].val
        return [item.scalar_type, item.sizes, item.dim_order] if hasattr(item, "sizes") else type(item).__name__

    calls = [instruction.instr_args for instruction in plan.chains[0].instructions]
    return {
        "inputs": [str(method.input_tensor_meta(index)) for index in range(method.num_inputs())],
        "outputs": [str(method.output_tensor_meta(index)) for index in range(method.num_outputs())],
        "calls": [(type(call).__name__, list(map(value, call.args))) for call in calls],
        "operators": [(operator.name, operator.overload) for operator in plan.operators],
        "delegates": [delegate.id for delegate in plan.delegates],
        "containers": vars(plan.container_meta_type),
    }


Path("theirs.pte").write_bytes(their_own())
Path("read.json").write_text(json.dumps({path.stem: described(path) for path in Path().glob("*.pte")}))
