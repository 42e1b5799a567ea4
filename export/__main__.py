"""Build an engine, the file that makes forecasts, from a checkpoint or a bundled model."""

from pathlib import Path

from runtime import bundled, cli, files


def main() -> None:
    parser = cli.parser("export", __doc__)
    add = parser.add_argument
    add(
        "model", help=f"a .safetensors checkpoint, or a bundled model: {', '.join(bundled.names())}"
    )
    add(
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="its suffix chooses the kind: .kernels (our own GPU kernels), .plan (TensorRT), "
        ".onnx (CPU or GPU), or .safetensors for a checkpoint",
    )
    add(
        "--arch",
        metavar="sm_XX",
        help="build for this GPU architecture alone, such as sm_90 for an H100; "
        "default: as many as the kind of engine can hold",
    )
    add(
        "--grid",
        type=cli.positive,
        nargs="+",
        metavar="CELLS",
        help="build for a domain with so many cells along each axis, at the same spacing; "
        "for compact models",
    )
    add("--fp16", action="store_true", help="store fp16 weights, which halves a .onnx file")
    add("--overwrite", action="store_true", help="replace the output if it exists")
    args = parser.parse_args()

    with cli.needs_extra("export"):
        from export import engines, grids, models

        inputs = [bundled.resolve(args.model)]
        with files.claimed(args.output, engines.WRITERS, args.overwrite, inputs) as draft:
            checkpoint = models.load(args.model)
            learnt = checkpoint.spec.grid
            checkpoint = grids.resized(checkpoint, tuple(args.grid or learnt))
            files.check_room(args.output, checkpoint.size() // 2)
            if args.fp16:
                models.round_to_fp16(checkpoint)
            note = engines.write(checkpoint, draft, args.arch)
    print(f"wrote {args.output} ({args.output.stat().st_size / 1e6:.1f} MB). {note}")
    if checkpoint.spec.grid != learnt:
        print(grids.TRUST_WITHHELD)


if __name__ == "__main__":
    cli.run(main)
