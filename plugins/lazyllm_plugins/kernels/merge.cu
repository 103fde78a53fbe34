// Scatter dropped states to the Aux Cache, and gather revived ones from it. A block copies one row.
// No row is both dropped and revived, so the blocks are independent.
extern "C" __global__ void merge(
    Element* aux,               // [capacity, width]
    const Element* hidden,      // [count, width]
    const Index* dropped,       // [leaving] rows of hidden
    const Index* dropped_rows,  // [leaving] rows of aux
    const Index* revived_rows,  // [blocks - leaving] rows of aux
    Element* revived,           // [blocks - leaving, width]
    int capacity, int count, int width, int leaving
) {
    const int block = blockIdx.x;
    const bool leaves = block < leaving;
    const Index aux_row = leaves ? dropped_rows[block] : revived_rows[block - leaving];
    const Index own_row = leaves ? dropped[block] : block - leaving;
    // TensorRT's builder may time a plugin on arbitrary data.
    if (aux_row < 0 || aux_row >= capacity || (leaves && (own_row < 0 || own_row >= count))) return;

    const Element* source = leaves ? hidden + own_row * width : aux + aux_row * width;
    Element* target = leaves ? aux + aux_row * width : revived + own_row * width;
    for (int column = threadIdx.x; column < width; column += blockDim.x) target[column] = source[column];
}
