"""Which instructions the kernels may use."""

from llvmlite import binding

_ARM = ("aarch64", "arm64")
_DOT = """
define i32 @dot(<16 x i8> %a, <16 x i8> %b) {
  %x = sext <16 x i8> %a to <16 x i32>
  %y = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %x, %y
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
"""


def features(triple: str, cpu: str, listed: str) -> frozenset[str]:
    """On ARM, LLVM lists few features or none, and takes the rest from the processor's name. So see what it emits."""
    found = {name[1:] for name in listed.split(",") if name.startswith("+")}
    if triple.startswith(_ARM):
        machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu, features=listed)
        found |= {"neon", "dotprod"} if "sdot" in machine.emit_assembly(binding.parse_assembly(_DOT)) else {"neon"}
    return frozenset(found)
