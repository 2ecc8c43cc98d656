// Asks oneDNN to build what torch would ask of it on an Intel GPU. scripts/oracle.py compiles and drives this.
// Each line of input is a request. What oneDNN prints comes first, and then one line that starts with "answer".
#include <unistd.h>

#include <ctime>
#include <iostream>
#include <map>
#include <oneapi/dnnl/dnnl.hpp>
#include <oneapi/dnnl/dnnl_graph.hpp>
#include <sstream>

using Dims = dnnl::memory::dims;

// A request is words such as `dtype=bf16 input=1,128,64,64`.
struct Request {
    std::map<std::string, std::string> words;

    explicit Request(const std::string &line) {
        std::istringstream stream(line);
        for (std::string name, value; std::getline(stream >> std::ws, name, '=') && stream >> value;) words[name] = value;
    }
    bool is(const char *name, const char *value) const { return words.at(name) == value; }
    Dims dims(const char *name) const {
        Dims numbers;
        std::istringstream stream(words.at(name));
        for (std::string number; std::getline(stream, number, ',');) numbers.push_back(std::stoll(number));
        return numbers;
    }
    int64_t number(const char *name) const { return dims(name).at(0); }
    template <typename Type> Type dtype() const {
        return is("dtype", "float32") ? Type::f32 : is("dtype", "float16") ? Type::f16 : Type::bf16;
    }
};

// The graph of torch's mkldnn/xpu/detail/Attention.cpp. oneDNN's log tells which kernel it got.
static std::string attention(const Request &request, const dnnl::engine &engine) {
    using namespace dnnl::graph;
    using Tensor = logical_tensor;
    using Type = Tensor::data_type;
    const bool wide_scores = dnnl::version()->minor >= 8;  // before, torch's graph had one dtype throughout
    const Type dtype = request.dtype<Type>(), score_type = wide_scores ? Type::f32 : dtype;
    const int64_t queries = request.number("queries"), keys = request.number("keys"), group = request.number("group");
    const int64_t head = request.number("head"), value_head = request.number("value_head");

    size_t ids = 0;
    graph network(dnnl::engine::kind::gpu);
    std::vector<Tensor> inputs;
    auto matrices = [&](int64_t heads, int64_t rows, int64_t columns) {
        Dims shape = group > 1 ? Dims{1, 1, heads, rows, columns} : Dims{1, heads, rows, columns};
        return Tensor(ids++, dtype, shape, Tensor::layout_type::strided);
    };
    auto input = [&](const Tensor &tensor) { return inputs.emplace_back(tensor); };
    auto scalar = [&] {
        return input({ids++, score_type, Dims{1}, Tensor::layout_type::strided, Tensor::property_type::constant});
    };
    auto apply = [&](op::kind kind, const std::vector<Tensor> &operands, Type type, auto configure) {
        Tensor result(ids++, type);
        op step(ids++, kind, operands, {result});
        configure(step);
        network.add_op(step);
        return result;
    };
    auto plain = [](op &) {};
    auto along = [](int64_t axis) { return [axis](op &step) { step.set_attr<int64_t>(op::attr::axis, axis); }; };

    Tensor scores = apply(op::kind::MatMul, {input(matrices(group, queries, head)), input(matrices(1, keys, head))},
                          score_type, [](op &step) { step.set_attr<bool>(op::attr::transpose_b, true); });
    scores = apply(op::kind::Multiply, {scores, scalar()}, score_type, plain);
    if (request.is("mask", "causal")) {
        Tensor row = apply(op::kind::GenIndex, {scores}, Type::s32, along(-2));
        Tensor column = apply(op::kind::GenIndex, {scores}, Type::s32, along(-1));
        Tensor visible = apply(op::kind::GreaterEqual, {row, column}, Type::boolean, plain);
        scores = apply(op::kind::Select, {visible, scores, scalar()}, score_type, plain);
    } else if (!request.is("mask", "none")) {
        Tensor mask = input(matrices(1, request.is("mask", "row") ? 1 : queries, keys));
        scores = apply(op::kind::Add, {scores, mask}, score_type, plain);
    }
    Tensor weights = apply(op::kind::SoftMax, {scores}, dtype, [&](op &step) {
        along(-1)(step);
        if (wide_scores) step.set_attr<std::string>(op::attr::mode, "inf_as_zero");
    });
    Tensor result = matrices(group, queries, value_head);
    network.add_op(op(ids++, op::kind::MatMul, {weights, input(matrices(1, keys, value_head))}, {result}));
    network.finalize();
    auto partitions = network.get_partitions();
    if (partitions.size() != 1) throw std::runtime_error("the graph is not one partition");
    partitions[0].compile(inputs, {result}, engine);
    return "compiled 0";
}

// The primitives of torch's mkldnn/xpu/detail/Conv.cpp and Deconv.cpp. Returns the kernel's name and scratch bytes.
static std::string convolution(const Request &request, const dnnl::engine &engine) {
    using namespace dnnl;
    const auto dtype = request.dtype<memory::data_type>();
    const bool transposed = request.is("transposed", "1");
    auto dense = [&](const char *name, bool swap_channels = false) {
        Dims shape = request.dims(name), strides(shape.size());
        std::vector<size_t> innermost_first;
        for (size_t axis = shape.size(); axis-- > 2;) innermost_first.push_back(axis);
        innermost_first.insert(request.is("channels_last", "1") ? innermost_first.begin() : innermost_first.end(), 1);
        innermost_first.push_back(0);
        int64_t stride = 1;
        for (size_t axis : innermost_first) strides[axis] = stride, stride *= shape[axis];
        if (swap_channels) std::swap(shape[0], shape[1]), std::swap(strides[0], strides[1]);
        return memory::desc(shape, dtype, strides);
    };
    const Dims stride = request.dims("stride"), padding = request.dims("padding"), undilated(stride.size(), 0);
    const memory::desc source = dense("input"), weight = dense("weight", transposed), target = dense("output");
    memory::desc bias;
    if (request.is("bias", "1")) bias = {{request.dims("output")[1]}, dtype, memory::format_tag::x};
    primitive_attr attributes;
    attributes.set_scratchpad_mode(scratchpad_mode::user);
    primitive_desc chosen;
    if (transposed)
        chosen = deconvolution_forward::primitive_desc(engine, prop_kind::forward, algorithm::deconvolution_direct, source,
                                                       weight, bias, target, stride, undilated, padding, padding, attributes);
    else
        chosen = convolution_forward::primitive_desc(engine, prop_kind::forward, algorithm::convolution_direct, source,
                                                     weight, bias, target, stride, undilated, padding, padding, attributes);
    primitive built(chosen);
    return std::string(chosen.impl_info_str()) + " " + std::to_string(chosen.scratchpad_desc().get_size());
}

// Safe attention's second product: torch's baddbmm with one number to add to each row, as in mkldnn/xpu/Blas.cpp.
static std::string shifted_product(const Request &request, const dnnl::engine &engine) {
    using namespace dnnl;
    using Tag = memory::format_tag;
    const auto dtype = request.dtype<memory::data_type>();
    const int64_t queries = request.number("queries"), keys = request.number("keys"), head = request.number("head");
    post_ops after;
    after.append_eltwise(algorithm::eltwise_linear, -1e-4f, 0);
    after.append_binary(algorithm::binary_add, {{1, queries, 1}, dtype, Tag::abc});
    after.append_eltwise(algorithm::eltwise_linear, -1024, 0);
    primitive_attr attributes;
    attributes.set_post_ops(after);
    attributes.set_scratchpad_mode(scratchpad_mode::user);
    matmul::primitive_desc chosen(engine, {{1, queries, head}, dtype, Tag::abc}, {{1, head, keys}, dtype, Tag::acb},
                                  {{1, queries, keys}, dtype, Tag::abc}, attributes);
    primitive built(chosen);
    return std::string(chosen.impl_info_str()) + " " + std::to_string(chosen.scratchpad_desc().get_size());
}

// torch's mm, addmm, _int_mm and _scaled_mm. The right operand is a linear layer's weight, so it is transposed.
static std::string product(const Request &request, const dnnl::engine &engine) {
    using namespace dnnl;
    using Tag = memory::format_tag;
    using Type = memory::data_type;
    const bool int8 = request.is("dtype", "int8"), fp8 = request.is("dtype", "float8_e4m3fn");
    const Type given = int8 ? Type::s8 : fp8 ? Type::f8_e4m3 : request.dtype<Type>();
    const Type result = int8 ? Type::s32 : fp8 ? Type::f32 : given;
    const int64_t rows = request.number("rows"), inner = request.number("inner"), columns = request.number("columns");
    post_ops after;
    if (request.is("form", "scaled")) after.append_eltwise(algorithm::eltwise_linear, 1.f / request.number("divisor"), 0);
    if (request.is("form", "added")) after.append_eltwise(algorithm::eltwise_linear, 1, 0), after.append_sum();
    primitive_attr attributes;
    attributes.set_post_ops(after);
    attributes.set_scratchpad_mode(scratchpad_mode::user);
    if (fp8) attributes.set_scales_mask(DNNL_ARG_SRC, 0), attributes.set_scales_mask(DNNL_ARG_WEIGHTS, 0);
    memory::desc bias;
    if (request.is("form", "bias")) bias = {{1, columns}, given, Tag::ab};
    const Tag layout = request.is("form", "rotation") ? Tag::ab : Tag::ba;
    matmul::primitive_desc chosen(engine, {{rows, inner}, given, Tag::ab}, {{inner, columns}, given, layout}, bias,
                                  {{rows, columns}, result, Tag::ab}, attributes);
    primitive built(chosen);
    return std::string(chosen.impl_info_str()) + " " + std::to_string(chosen.scratchpad_desc().get_size());
}

int main() {
    const dnnl::engine engine(dnnl::engine::kind::gpu, 0);
    const auto *version = dnnl::version();
    std::cout << "oneDNN " << version->major << "." << version->minor << "." << version->patch << std::endl;
    const std::map<std::string, decltype(&attention)> builders = {
        {"attention", attention}, {"convolution", convolution}, {"shifted_product", shifted_product},
        {"product", product}};
    for (std::string line; std::getline(std::cin, line);) {
        const Request request(line);
        const std::clock_t start = std::clock();
        try {
            const std::string built = builders.at(request.words.at("build"))(request, engine);
            std::cout << "\nanswer " << built << " " << double(std::clock() - start) / CLOCKS_PER_SEC << std::endl;
        } catch (const std::exception &error) {
            std::cout << "\n" << error.what() << "\nanswer error 0 0" << std::endl;
        }
    }
    _exit(0);  // without hardware, the driver cannot unload cleanly
}
