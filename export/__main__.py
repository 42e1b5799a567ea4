"""Build an engine from a checkpoint or a bundled model."""

import argparse
from pathlib import Path

from runtime import bundled, cli, files


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m export", description=__doc__)
    add = parser.add_argument
    add("model", help=f"a checkpoint, or one of: {', '.join(bundled.names())}")
    add(
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="dit.kernels, dit.plan or dit.onnx",
    )
    add(
        "--arch",
        metavar="sm_XX",
        help="the one GPU to build for; default: all that the kind allows",
    )
    add("--fp16", action="store_true", help="round the weights to fp16, which halves dit.onnx")
    add("--overwrite", action="store_true", help="replace the output if it exists")
    args = parser.parse_args()

    with cli.needs_extra("export"):
        from export import engines, models

        inputs = [bundled.resolve(args.model)]
        with files.claimed(args.output, engines.WRITERS, args.overwrite, inputs) as draft:
            checkpoint = models.load(args.model)
            files.check_room(args.output, checkpoint.size() // 2)
            if args.fp16:
                models.round_to_fp16(checkpoint)
            note = engines.write(checkpoint, draft, args.arch)
    print(f"wrote {args.output} ({args.output.stat().st_size / 1e6:.1f} MB). {note}")


if __name__ == "__main__":
    cli.run(main)
