"""Prints the integer product's assembly in each format, for a target triple and the NUMBA_CPU_FEATURES that are set."""

import json
import os
import sys

from llvmlite import binding, ir

from lookup.runners.cpu.dots import USABLE_DOTS
from lookup.runners.cpu.integer_panels import IntegerLayout
from lookup.runners.cpu.integer_tiles import emit_tall_tile
from lookup.runners.cpu.simd import I8, I64, Emitter
from tests.support.quantized import FORMATS


def assembly(layout, machine):
    module, data, sums = ir.Module(), I8.as_pointer(), ir.FloatType().as_pointer()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [sums, data, I64, I64, data, I64, I64, sums]), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    emit_tall_tile(Emitter(builder), layout, *function.args)
    builder.ret_void()
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    return machine.emit_assembly(parsed)


if __name__ == "__main__":
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(sys.argv[1]).create_target_machine(features=os.environ["NUMBA_CPU_FEATURES"])
    layouts = {name: IntegerLayout(each, USABLE_DOTS[0]) for name, each in FORMATS.items() if not each.fp8}
    print(json.dumps({name: assembly(layout, machine) for name, layout in layouts.items()}))
