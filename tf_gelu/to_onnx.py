"""`python -m tf_gelu.to_onnx` is `python -m tf2onnx.convert`, in a process that has tf_gelu."""

if __name__ == "__main__":
    from tf2onnx import convert

    convert.main()
