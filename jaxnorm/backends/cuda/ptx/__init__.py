"""All inline PTX of the kernels. These functions run while CuTeDSL traces a kernel."""
