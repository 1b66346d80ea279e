"""PyTorch's native functions that open a file, most of them private. This imports no torch.

Each is a path from `torch`, the position of the file's name (counting `self`), and its keyword.
"""

WRITERS = (
    ("_C.PyTorchFileWriter.__init__", 1, "file_name"),
    ("_C.ScriptModule.save", 1, "filename"),
    ("_C.ScriptModule._save_for_mobile", 1, "filename"),
    ("_C.ScriptFunction.save", 1, "filename"),
    ("_C._autograd._ProfilerResult.save", 1, "path"),
)
READERS = (("_C.PyTorchFileReader.__init__", 1, "file_name"), ("_C.import_ir_module", 1, "filename"))
UPDATERS = (("_C._distributed_c10d.FileStore.__init__", 1, "file_name"),)
MAPPERS = (("UntypedStorage.from_file", 0, "filename"), ("from_file", 0, "filename"))

# The function of `torch.utils.cpp_extension` that gives an extension's folder in the cache, and makes it.
EXTENSION_FOLDER = "_get_build_directory"
COMPILING_MODULES = ("torch.utils.cpp_extension", "torch._inductor")  # these start a compiler
COMPILER = "torch._dynamo"  # every optimizer imports it
# Some versions, such as 2.5, write this module into a new temporary folder each time that they are imported.
GENERATED_MODULE = "_remote_module_non_scriptable"
