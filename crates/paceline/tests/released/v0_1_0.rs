//! Written by `tools/released_interface.py` at the release. Do not edit it.

// paceline::Backward
const _: () = { fn check<'a>(this: &mut paceline::Backward<'a>) { match this {
    paceline::Backward { .. } => { }
} } };

// paceline::Context
const _: () = { fn check(this: &mut paceline::Context) { match this {
    paceline::Context { .. } => { }
} } };

// paceline::DType
const _: () = { fn check() -> paceline::DType { paceline::DType::F32 } };
const _: () = { fn check() -> paceline::DType { paceline::DType::BF16 } };
const _: () = { fn check() -> paceline::DType { paceline::DType::F16 } };
const _: () = { fn check() -> paceline::DType { paceline::DType::F8E4M3 } };
const _: () = { fn check() -> paceline::DType { paceline::DType::F8E5M2 } };
const _: () = { fn check() -> paceline::DType { paceline::DType::I32 } };
const _: () = { fn check(this: &mut paceline::DType) { match this {
    paceline::DType::F32 { .. } => { }
    paceline::DType::BF16 { .. } => { }
    paceline::DType::F16 { .. } => { }
    paceline::DType::F8E4M3 { .. } => { }
    paceline::DType::F8E5M2 { .. } => { }
    paceline::DType::I32 { .. } => { }
    _ => {}
} } };

// paceline::Device
const _: () = { fn check(this: &mut paceline::Device) { match this {
    paceline::Device { .. } => { }
} } };

// paceline::Error
const _: () = { fn check(field_0: String) -> paceline::Error { paceline::Error::Unavailable(field_0) } };
const _: () = { fn check(field_0: String) -> paceline::Error { paceline::Error::Backend(field_0) } };
const _: () = { fn check(field_0: String) -> paceline::Error { paceline::Error::Transport(field_0) } };
const _: () = { fn check(field_0: String) -> paceline::Error { paceline::Error::File(field_0) } };
const _: () = { fn check(this: &mut paceline::Error) { match this {
    paceline::Error::Invalid { op: field_op, reason: field_reason, .. } => { let _: &mut String = field_op; let _: &mut String = field_reason; }
    paceline::Error::OutOfMemory { device: field_device, needed: field_needed, available: field_available, .. } => { let _: &mut String = field_device; let _: &mut usize = field_needed; let _: &mut usize = field_available; }
    paceline::Error::Unavailable { 0: field_0, .. } => { let _: &mut String = field_0; }
    paceline::Error::Backend { 0: field_0, .. } => { let _: &mut String = field_0; }
    paceline::Error::Transport { 0: field_0, .. } => { let _: &mut String = field_0; }
    paceline::Error::File { 0: field_0, .. } => { let _: &mut String = field_0; }
    _ => {}
} } };

// paceline::Fp8Tensor
const _: () = { fn check(this: &mut paceline::Fp8Tensor) { match this {
    paceline::Fp8Tensor { .. } => { }
} } };

// paceline::Group
const _: () = { fn check(this: &mut paceline::Group) { match this {
    paceline::Group { .. } => { }
} } };

// paceline::Layout
const _: () = { fn check(this: &mut paceline::Layout) { match this {
    paceline::Layout { tensor: field_tensor, data: field_data, pipeline: field_pipeline, .. } => { let _: &mut usize = field_tensor; let _: &mut usize = field_data; let _: &mut usize = field_pipeline; }
} } };

// paceline::Meeting
const _: () = { fn check(this: &mut paceline::Meeting) { match this {
    paceline::Meeting { .. } => { }
} } };

// paceline::Mesh
const _: () = { fn check(this: &mut paceline::Mesh) { match this {
    paceline::Mesh { .. } => { }
} } };

// paceline::Op
const _: () = { fn check<'this, This: paceline::Op + ?Sized>(this: &'this This) -> &'this str { <This as paceline::Op>::name(this) } };
const _: () = { fn check<This: paceline::Op + ?Sized>(this: &This, inputs: Vec<paceline::Tensor>) -> paceline::Result<Vec<paceline::Tensor>> { <This as paceline::Op>::forward(this, inputs) } };
const _: () = { fn check<This: paceline::Op + ?Sized>(this: &This, needs_gradient: &[bool]) -> Vec<paceline::Slot> { <This as paceline::Op>::saves(this, needs_gradient) } };
const _: () = { fn check<This: paceline::Op + ?Sized>(this: &This, pass: &mut paceline::Backward<'_>) -> paceline::Result<()> { <This as paceline::Op>::backward(this, pass) } };
const _: () = { fn check(_: &dyn paceline::Op) {} };
const _: () = { fn check<This: paceline::Op>() { fn implements<T: ?Sized + Send + Sync + 'static>() {} implements::<This>() } };
const _: () = { struct Mine<T>(T); impl<T> paceline::Op for Mine<T> where Self: Send + Sync + 'static {
    fn name(self: &Self) -> &str { unimplemented!() }
    fn forward(self: &Self, _: Vec<paceline::Tensor>) -> paceline::Result<Vec<paceline::Tensor>> { unimplemented!() }
    fn backward(self: &Self, _: &mut paceline::Backward<'_>) -> paceline::Result<()> { unimplemented!() }
} };
const _: () = { struct Mine<T>(T); impl<T> paceline::Op for Mine<T> where Self: Send + Sync + 'static {
    fn name(self: &Self) -> &str { unimplemented!() }
    fn forward(self: &Self, _: Vec<paceline::Tensor>) -> paceline::Result<Vec<paceline::Tensor>> { unimplemented!() }
    fn saves(self: &Self, _: &[bool]) -> Vec<paceline::Slot> { unimplemented!() }
    fn backward(self: &Self, _: &mut paceline::Backward<'_>) -> paceline::Result<()> { unimplemented!() }
} };

// paceline::Optimizer
const _: () = { fn check(this: &mut paceline::Optimizer) { match this {
    paceline::Optimizer { .. } => { }
} } };

// paceline::OptimizerConfig
const _: () = { fn check(this: &mut paceline::OptimizerConfig) { match this {
    paceline::OptimizerConfig { .. } => { }
} } };

// paceline::Outputs
const _: () = { fn check<This: paceline::Outputs + ?Sized>(this: &mut This, visit: &mut dyn FnMut(&mut paceline::Tensor)) { <This as paceline::Outputs>::for_each(this, visit) } };
const _: () = { fn check(_: &dyn paceline::Outputs) {} };
const _: () = { struct Mine<T>(T); impl<T> paceline::Outputs for Mine<T> where Self:  {
    fn for_each(self: &mut Self, _: &mut dyn FnMut(&mut paceline::Tensor)) { unimplemented!() }
} };
const _: () = { struct Mine<T>(T); impl<T> paceline::Outputs for Mine<T> where Self:  {
    fn for_each(self: &mut Self, _: &mut dyn FnMut(&mut paceline::Tensor)) { unimplemented!() }
} };

// paceline::Parameter
const _: () = { fn check(this: &mut paceline::Parameter) { match this {
    paceline::Parameter { .. } => { }
} } };

// paceline::Process
const _: () = { fn check(this: &mut paceline::Process) { match this {
    paceline::Process { rank: field_rank, world_size: field_world_size, local_rank: field_local_rank, .. } => { let _: &mut usize = field_rank; let _: &mut usize = field_world_size; let _: &mut usize = field_local_rank; }
} } };

// paceline::Reduce
const _: () = { fn check() -> paceline::Reduce { paceline::Reduce::Mean } };
const _: () = { fn check() -> paceline::Reduce { paceline::Reduce::Sum } };
const _: () = { fn check(this: &mut paceline::Reduce) { match this {
    paceline::Reduce::Mean { .. } => { }
    paceline::Reduce::Sum { .. } => { }
    _ => {}
} } };

// paceline::Result
const _: () = { fn check<T, E>(this: paceline::Result<T, E>) -> std::result::Result<T, E> { this } };
const _: () = { fn check<T>(this: paceline::Result<T>) -> std::result::Result<T, paceline::Error> { this } };

// paceline::Slot
const _: () = { fn check(field_0: usize) -> paceline::Slot { paceline::Slot::Input(field_0) } };
const _: () = { fn check(field_0: usize) -> paceline::Slot { paceline::Slot::Output(field_0) } };
const _: () = { fn check(this: &mut paceline::Slot) { match this {
    paceline::Slot::Input { 0: field_0, .. } => { let _: &mut usize = field_0; }
    paceline::Slot::Output { 0: field_0, .. } => { let _: &mut usize = field_0; }
    _ => {}
} } };

// paceline::StateDict
const _: () = { fn check(this: &mut paceline::StateDict) { match this {
    paceline::StateDict { .. } => { }
} } };

// paceline::Step
const _: () = { fn check(this: &mut paceline::Step) { match this {
    paceline::Step { gradient_norm: field_gradient_norm, skipped: field_skipped, .. } => { let _: &mut f32 = field_gradient_norm; let _: &mut bool = field_skipped; }
} } };

// paceline::Tensor
const _: () = { fn check(this: &mut paceline::Tensor) { match this {
    paceline::Tensor { .. } => { }
} } };

// paceline::apply
const _: () = { fn check(op: impl paceline::Op, inputs: &[&paceline::Tensor]) -> paceline::Result<Vec<paceline::Tensor>> { paceline::apply(op, inputs) } };

// paceline::nn::Activation
const _: () = { fn check() -> paceline::nn::Activation { paceline::nn::Activation::Relu } };
const _: () = { fn check() -> paceline::nn::Activation { paceline::nn::Activation::Gelu } };
const _: () = { fn check() -> paceline::nn::Activation { paceline::nn::Activation::GeluTanh } };
const _: () = { fn check() -> paceline::nn::Activation { paceline::nn::Activation::Silu } };
const _: () = { fn check(this: &mut paceline::nn::Activation) { match this {
    paceline::nn::Activation::Relu { .. } => { }
    paceline::nn::Activation::Gelu { .. } => { }
    paceline::nn::Activation::GeluTanh { .. } => { }
    paceline::nn::Activation::Silu { .. } => { }
    _ => {}
} } };

// paceline::nn::Attention
const _: () = { fn check(this: &mut paceline::nn::Attention) { match this {
    paceline::nn::Attention { .. } => { }
} } };

// paceline::nn::AttentionConfig
const _: () = { fn check(this: &mut paceline::nn::AttentionConfig) { match this {
    paceline::nn::AttentionConfig { width: field_width, heads: field_heads, kv_heads: field_kv_heads, head_dim: field_head_dim, causal: field_causal, window: field_window, dropout: field_dropout, qkv_bias: field_qkv_bias, out_bias: field_out_bias, head_norm: field_head_norm, rotary: field_rotary, .. } => { let _: &mut usize = field_width; let _: &mut usize = field_heads; let _: &mut usize = field_kv_heads; let _: &mut usize = field_head_dim; let _: &mut bool = field_causal; let _: &mut Option<usize> = field_window; let _: &mut f32 = field_dropout; let _: &mut bool = field_qkv_bias; let _: &mut bool = field_out_bias; let _: &mut Option<f32> = field_head_norm; let _: &mut Option<paceline::nn::Rotary> = field_rotary; }
} } };

// paceline::nn::Block
const _: () = { fn check(this: &mut paceline::nn::Block) { match this {
    paceline::nn::Block { recompute: field_recompute, .. } => { let _: &mut paceline::nn::BlockRecompute = field_recompute; }
} } };

// paceline::nn::BlockConfig
const _: () = { fn check(this: &mut paceline::nn::BlockConfig) { match this {
    paceline::nn::BlockConfig { attention: field_attention, mlp: field_mlp, mlp_width: field_mlp_width, mlp_bias: field_mlp_bias, norm: field_norm, epsilon: field_epsilon, dropout: field_dropout, .. } => { let _: &mut paceline::nn::AttentionConfig = field_attention; let _: &mut paceline::nn::Mlp = field_mlp; let _: &mut usize = field_mlp_width; let _: &mut bool = field_mlp_bias; let _: &mut paceline::nn::NormKind = field_norm; let _: &mut f32 = field_epsilon; let _: &mut f32 = field_dropout; }
} } };

// paceline::nn::BlockRecompute
const _: () = { fn check(this: &mut paceline::nn::BlockRecompute) { match this {
    paceline::nn::BlockRecompute { norms: field_norms, activation: field_activation, .. } => { let _: &mut bool = field_norms; let _: &mut bool = field_activation; }
} } };

// paceline::nn::Dropout
const _: () = { fn check(this: &mut paceline::nn::Dropout) { match this {
    paceline::nn::Dropout { .. } => { }
} } };

// paceline::nn::Embedding
const _: () = { fn check(this: &mut paceline::nn::Embedding) { match this {
    paceline::nn::Embedding { .. } => { }
} } };

// paceline::nn::Init
const _: () = { fn check(this: &mut paceline::nn::Init) { match this {
    paceline::nn::Init { .. } => { }
} } };

// paceline::nn::Layer
const _: () = { fn check<This: paceline::nn::Layer + ?Sized>(this: &This, input: &paceline::Tensor, context: &mut paceline::Context) -> paceline::Result<paceline::Tensor> { <This as paceline::nn::Layer>::forward(this, input, context) } };
const _: () = { fn check<This: paceline::nn::Layer + ?Sized>(this: &This, inputs: Vec<paceline::Tensor>, context: &mut paceline::Context) -> paceline::Result<Vec<paceline::Tensor>> { <This as paceline::nn::Layer>::forward_many(this, inputs, context) } };
const _: () = { fn check(_: &dyn paceline::nn::Layer) {} };
const _: () = { fn check<This: paceline::nn::Layer>() { fn implements<T: ?Sized + paceline::nn::Module>() {} implements::<This>() } };
const _: () = { struct Mine<T>(T); impl<T> paceline::nn::Layer for Mine<T> where Self: paceline::nn::Module {
    fn forward(self: &Self, _: &paceline::Tensor, _: &mut paceline::Context) -> paceline::Result<paceline::Tensor> { unimplemented!() }
} };
const _: () = { struct Mine<T>(T); impl<T> paceline::nn::Layer for Mine<T> where Self: paceline::nn::Module {
    fn forward(self: &Self, _: &paceline::Tensor, _: &mut paceline::Context) -> paceline::Result<paceline::Tensor> { unimplemented!() }
    fn forward_many(self: &Self, _: Vec<paceline::Tensor>, _: &mut paceline::Context) -> paceline::Result<Vec<paceline::Tensor>> { unimplemented!() }
} };

// paceline::nn::Linear
const _: () = { fn check(this: &mut paceline::nn::Linear) { match this {
    paceline::nn::Linear { .. } => { }
} } };

// paceline::nn::Mlp
const _: () = { fn check(field_0: paceline::nn::Activation) -> paceline::nn::Mlp { paceline::nn::Mlp::Plain(field_0) } };
const _: () = { fn check() -> paceline::nn::Mlp { paceline::nn::Mlp::SwiGlu } };
const _: () = { fn check(this: &mut paceline::nn::Mlp) { match this {
    paceline::nn::Mlp::Plain { 0: field_0, .. } => { let _: &mut paceline::nn::Activation = field_0; }
    paceline::nn::Mlp::SwiGlu { .. } => { }
    _ => {}
} } };

// paceline::nn::Module
const _: () = { fn check<This: paceline::nn::Module + ?Sized>(this: &mut This, visitor: &mut paceline::nn::Visitor<'_>) { <This as paceline::nn::Module>::visit(this, visitor) } };
const _: () = { fn check<This: paceline::nn::Module + ?Sized>(this: &This) -> Vec<(String, paceline::Parameter)> { <This as paceline::nn::Module>::named_parameters(this) } };
const _: () = { fn check<This: paceline::nn::Module + ?Sized>(this: &This) -> Vec<paceline::Parameter> { <This as paceline::nn::Module>::parameters(this) } };
const _: () = { fn check<This: paceline::nn::Module + ?Sized>(this: &This) { <This as paceline::nn::Module>::clear_gradients(this) } };
const _: () = { fn check<This: paceline::nn::Module + ?Sized>(this: &This) -> paceline::Result<paceline::StateDict> { <This as paceline::nn::Module>::state_dict(this) } };
const _: () = { fn check<This: paceline::nn::Module + ?Sized>(this: &This, state: &paceline::StateDict) -> paceline::Result<()> { <This as paceline::nn::Module>::load_state_dict(this, state) } };
const _: () = { fn check<This: paceline::nn::Module>(this: &This) -> paceline::Result<This> where This: Sized { <This as paceline::nn::Module>::deep_copy(this) } };
const _: () = { fn check<This: paceline::nn::Module>(this: &This, device: &paceline::Device) -> paceline::Result<This> where This: Sized { <This as paceline::nn::Module>::to_device(this, device) } };
const _: () = { fn check<This: paceline::nn::Module>(this: &This, dtype: paceline::DType) -> paceline::Result<This> where This: Sized { <This as paceline::nn::Module>::to_dtype(this, dtype) } };
const _: () = { fn check(_: &dyn paceline::nn::Module) {} };
const _: () = { fn check<This: paceline::nn::Module>() { fn implements<T: ?Sized + Send + Sync>() {} implements::<This>() } };
const _: () = { #[derive(Clone)] struct Mine<T>(T); impl<T> paceline::nn::Module for Mine<T> where Self: Clone + Send + Sync {
    fn visit(self: &mut Self, _: &mut paceline::nn::Visitor<'_>) { unimplemented!() }
} };
const _: () = { #[derive(Clone)] struct Mine<T>(T); impl<T> paceline::nn::Module for Mine<T> where Self: Clone + Send + Sync {
    fn visit(self: &mut Self, _: &mut paceline::nn::Visitor<'_>) { unimplemented!() }
    fn named_parameters(self: &Self) -> Vec<(String, paceline::Parameter)> { unimplemented!() }
    fn parameters(self: &Self) -> Vec<paceline::Parameter> { unimplemented!() }
    fn clear_gradients(self: &Self) { unimplemented!() }
    fn state_dict(self: &Self) -> paceline::Result<paceline::StateDict> { unimplemented!() }
    fn load_state_dict(self: &Self, _: &paceline::StateDict) -> paceline::Result<()> { unimplemented!() }
    fn deep_copy(self: &Self) -> paceline::Result<Self> where Self: Sized { unimplemented!() }
    fn to_device(self: &Self, _: &paceline::Device) -> paceline::Result<Self> where Self: Sized { unimplemented!() }
    fn to_dtype(self: &Self, _: paceline::DType) -> paceline::Result<Self> where Self: Sized { unimplemented!() }
} };

// paceline::nn::Norm
const _: () = { fn check(this: &mut paceline::nn::Norm) { match this {
    paceline::nn::Norm { .. } => { }
} } };

// paceline::nn::NormKind
const _: () = { fn check() -> paceline::nn::NormKind { paceline::nn::NormKind::Layer } };
const _: () = { fn check() -> paceline::nn::NormKind { paceline::nn::NormKind::Rms } };
const _: () = { fn check(this: &mut paceline::nn::NormKind) { match this {
    paceline::nn::NormKind::Layer { .. } => { }
    paceline::nn::NormKind::Rms { .. } => { }
    _ => {}
} } };

// paceline::nn::Recomputed
const _: () = { fn check<L>(this: &mut paceline::nn::Recomputed<L>) { match this {
    paceline::nn::Recomputed { layer: field_layer, enabled: field_enabled, .. } => { let _: &mut L = field_layer; let _: &mut bool = field_enabled; }
} } };

// paceline::nn::Rotary
const _: () = { fn check(this: &mut paceline::nn::Rotary) { match this {
    paceline::nn::Rotary { .. } => { }
} } };

// paceline::nn::Sequential
const _: () = { fn check(this: &mut paceline::nn::Sequential) { match this {
    paceline::nn::Sequential { .. } => { }
} } };

// paceline::nn::Start
const _: () = { fn check(field_0: f32) -> paceline::nn::Start { paceline::nn::Start::Constant(field_0) } };
const _: () = { fn check(field_0: f32) -> paceline::nn::Start { paceline::nn::Start::Normal(field_0) } };
const _: () = { fn check(field_0: f32) -> paceline::nn::Start { paceline::nn::Start::Uniform(field_0) } };
const _: () = { fn check(this: &mut paceline::nn::Start) { match this {
    paceline::nn::Start::Constant { 0: field_0, .. } => { let _: &mut f32 = field_0; }
    paceline::nn::Start::Normal { 0: field_0, .. } => { let _: &mut f32 = field_0; }
    paceline::nn::Start::Uniform { 0: field_0, .. } => { let _: &mut f32 = field_0; }
    _ => {}
} } };

// paceline::nn::Visitor
const _: () = { fn check<'a>(this: &mut paceline::nn::Visitor<'a>) { match this {
    paceline::nn::Visitor { .. } => { }
} } };

// paceline::no_grad
const _: () = { fn check<T>(work: impl FnOnce() -> T) -> T { paceline::no_grad::<T>(work) } };

// paceline::pipeline::Pipe
const _: () = { fn check(this: &mut paceline::pipeline::Pipe) { match this {
    paceline::pipeline::Pipe { .. } => { }
} } };

// paceline::pipeline::Pipeline
const _: () = { fn check(this: &mut paceline::pipeline::Pipeline) { match this {
    paceline::pipeline::Pipeline { .. } => { }
} } };

// paceline::pipeline::Rank
const _: () = { fn check(field_0: usize) -> paceline::pipeline::Rank { paceline::pipeline::Rank(field_0) } };
const _: () = { fn check(this: &mut paceline::pipeline::Rank) { match this {
    paceline::pipeline::Rank { 0: field_0, .. } => { let _: &mut usize = field_0; }
} } };

// paceline::pipeline::Recompute
const _: () = { fn check() -> paceline::pipeline::Recompute { paceline::pipeline::Recompute::Always } };
const _: () = { fn check() -> paceline::pipeline::Recompute { paceline::pipeline::Recompute::ExceptLast } };
const _: () = { fn check() -> paceline::pipeline::Recompute { paceline::pipeline::Recompute::Never } };
const _: () = { fn check(this: &mut paceline::pipeline::Recompute) { match this {
    paceline::pipeline::Recompute::Always { .. } => { }
    paceline::pipeline::Recompute::ExceptLast { .. } => { }
    paceline::pipeline::Recompute::Never { .. } => { }
    _ => {}
} } };

// paceline::pipeline::Schedule
const _: () = { fn check() -> paceline::pipeline::Schedule { paceline::pipeline::Schedule::GPipe } };
const _: () = { fn check() -> paceline::pipeline::Schedule { paceline::pipeline::Schedule::OneFOneB } };
const _: () = { fn check() -> paceline::pipeline::Schedule { paceline::pipeline::Schedule::Interleaved } };
const _: () = { fn check() -> paceline::pipeline::Schedule { paceline::pipeline::Schedule::ZbH1 } };
const _: () = { fn check() -> paceline::pipeline::Schedule { paceline::pipeline::Schedule::ZbV } };
const _: () = { fn check(this: &mut paceline::pipeline::Schedule) { match this {
    paceline::pipeline::Schedule::GPipe { .. } => { }
    paceline::pipeline::Schedule::OneFOneB { .. } => { }
    paceline::pipeline::Schedule::Interleaved { .. } => { }
    paceline::pipeline::Schedule::ZbH1 { .. } => { }
    paceline::pipeline::Schedule::ZbV { .. } => { }
    _ => {}
} } };

// paceline::pipeline::Stage
const _: () = { fn check(field_0: usize) -> paceline::pipeline::Stage { paceline::pipeline::Stage(field_0) } };
const _: () = { fn check(this: &mut paceline::pipeline::Stage) { match this {
    paceline::pipeline::Stage { 0: field_0, .. } => { let _: &mut usize = field_0; }
} } };

// paceline::pipeline::StageMap
const _: () = { fn check(this: &mut paceline::pipeline::StageMap) { match this {
    paceline::pipeline::StageMap { .. } => { }
} } };

// paceline::pipeline::balance_by_size
const _: () = { fn check(model: &paceline::nn::Sequential, sample: &[paceline::Tensor], partitions: usize) -> paceline::Result<Vec<usize>> { paceline::pipeline::balance_by_size(model, sample, partitions) } };

// paceline::pipeline::balance_by_time
const _: () = { fn check(model: &paceline::nn::Sequential, sample: &[paceline::Tensor], partitions: usize) -> paceline::Result<Vec<usize>> { paceline::pipeline::balance_by_time(model, sample, partitions) } };

// paceline::recompute
const _: () = { fn check<T: paceline::Outputs>(region: impl FnOnce() -> paceline::Result<T>) -> paceline::Result<T> { paceline::recompute::<T>(region) } };

// Methods, constants and implemented traits.
const _: () = { fn check(this: &mut paceline::Backward<'_>, input: usize, gradient: paceline::Tensor) -> paceline::Result<()> { <paceline::Backward<'_>>::give(this, input, gradient) } };
const _: () = { fn check(this: &paceline::Backward<'_>, output: usize) -> paceline::Result<paceline::Tensor> { <paceline::Backward<'_>>::gradient(this, output) } };
const _: () = { fn check(this: &paceline::Backward<'_>, input: usize) -> paceline::Result<paceline::Tensor> { <paceline::Backward<'_>>::input(this, input) } };
const _: () = { fn check(this: &paceline::Backward<'_>, input: usize) -> bool { <paceline::Backward<'_>>::needs(this, input) } };
const _: () = { fn check(this: &paceline::Backward<'_>, output: usize) -> paceline::Result<paceline::Tensor> { <paceline::Backward<'_>>::output(this, output) } };
const _: () = { fn check<'a>() { fn implements<T: ?Sized + Send + Unpin>() {} implements::<paceline::Backward<'a>>() } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + std::fmt::Debug>() {} implements::<paceline::Context>() } };
const _: () = { fn check(this: &mut paceline::Context) -> paceline::Context { <paceline::Context>::advance(this) } };
const _: () = { fn check() -> paceline::Context { <paceline::Context>::evaluation() } };
const _: () = { fn check(this: &paceline::Context, index: u64) -> paceline::Context { <paceline::Context>::fork(this, index) } };
const _: () = { fn check(this: &paceline::Context) -> bool { <paceline::Context>::is_training(this) } };
const _: () = { fn check(this: &paceline::Context, tensor: &paceline::Group, batch: usize, sequence: usize) -> paceline::Context { <paceline::Context>::sequence_parallel(this, tensor, batch, sequence) } };
const _: () = { fn check(this: &paceline::Context, sample: usize) -> paceline::Context { <paceline::Context>::starting_at(this, sample) } };
const _: () = { fn check(seed: u64) -> paceline::Context { <paceline::Context>::training(seed) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::DType>() } };
const _: () = { const fn check(this: paceline::DType) -> Option<f32> { <paceline::DType>::fp8_limit(this) } };
const _: () = { const fn check(this: paceline::DType) -> bool { <paceline::DType>::is_float(this) } };
const _: () = { const fn check(this: paceline::DType) -> usize { <paceline::DType>::size(this) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display>() {} implements::<paceline::Device>() } };
const _: () = { fn check() -> paceline::Result<paceline::Device> { <paceline::Device>::cpu() } };
const _: () = { fn check(threads: usize) -> paceline::Result<paceline::Device> { <paceline::Device>::cpu_with_threads(threads) } };
const _: () = { fn check(ordinal: usize) -> paceline::Result<paceline::Device> { <paceline::Device>::cuda(ordinal) } };
const _: () = { fn check(ordinal: usize) -> paceline::Result<paceline::Device> { <paceline::Device>::cuda_deterministic(ordinal) } };
const _: () = { fn check(this: &paceline::Device) -> usize { <paceline::Device>::live_bytes(this) } };
const _: () = { fn check(this: &paceline::Device) -> usize { <paceline::Device>::peak_bytes(this) } };
const _: () = { fn check(this: &paceline::Device) -> paceline::Result<()> { <paceline::Device>::synchronize(this) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + std::error::Error + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::Error>() } };
const _: () = { fn check(op: impl std::fmt::Display, reason: impl std::fmt::Display) -> paceline::Error { <paceline::Error>::invalid(op, reason) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + std::fmt::Debug>() {} implements::<paceline::Fp8Tensor>() } };
const _: () = { fn check(this: &paceline::Fp8Tensor) -> paceline::DType { <paceline::Fp8Tensor>::dtype(this) } };
const _: () = { fn check(this: &paceline::Fp8Tensor) -> paceline::Result<f32> { <paceline::Fp8Tensor>::maximum(this) } };
const _: () = { fn check(tensor: &paceline::Tensor, format: paceline::DType) -> paceline::Result<paceline::Fp8Tensor> { <paceline::Fp8Tensor>::new(tensor, format) } };
const _: () = { fn check(this: &paceline::Fp8Tensor) -> paceline::Result<f32> { <paceline::Fp8Tensor>::scale(this) } };
const _: () = { fn check<'this>(this: &'this paceline::Fp8Tensor) -> &'this [usize] { <paceline::Fp8Tensor>::shape(this) } };
const _: () = { fn check(this: &paceline::Fp8Tensor) -> paceline::Result<paceline::Tensor> { <paceline::Fp8Tensor>::to_tensor(this) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + std::fmt::Debug>() {} implements::<paceline::Group>() } };
const _: () = { fn check(this: &paceline::Group, reason: impl std::fmt::Display) { <paceline::Group>::abort(this, reason) } };
const _: () = { fn check(this: &paceline::Group) -> paceline::Result<()> { <paceline::Group>::barrier(this) } };
const _: () = { fn check(this: &paceline::Group, bytes: &[u8]) -> paceline::Result<Vec<Vec<u8>>> { <paceline::Group>::exchange(this, bytes) } };
const _: () = { fn check<'this>(this: &'this paceline::Group) -> &'this [usize] { <paceline::Group>::members(this) } };
const _: () = { fn check(this: &paceline::Group) -> usize { <paceline::Group>::rank(this) } };
const _: () = { fn check() -> paceline::Group { <paceline::Group>::single() } };
const _: () = { fn check(this: &paceline::Group) -> usize { <paceline::Group>::size(this) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Copy + Default + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::Layout>() } };
const _: () = { fn check(this: paceline::Layout, data: usize) -> paceline::Layout { <paceline::Layout>::data(this, data) } };
const _: () = { fn check(this: paceline::Layout, pipeline: usize) -> paceline::Layout { <paceline::Layout>::pipeline(this, pipeline) } };
const _: () = { fn check(this: paceline::Layout) -> usize { <paceline::Layout>::ranks(this) } };
const _: () = { fn check(this: paceline::Layout, tensor: usize) -> paceline::Layout { <paceline::Layout>::tensor(this, tensor) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::Meeting>() } };
const _: () = { fn check(dir: impl Into<std::path::PathBuf>) -> paceline::Meeting { <paceline::Meeting>::new(dir) } };
const _: () = { fn check(this: paceline::Meeting, settings: impl Into<String>) -> paceline::Meeting { <paceline::Meeting>::settings(this, settings) } };
const _: () = { fn check(this: paceline::Meeting, timeout: std::time::Duration) -> paceline::Meeting { <paceline::Meeting>::timeout(this, timeout) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + std::fmt::Debug>() {} implements::<paceline::Mesh>() } };
const _: () = { fn check<'this>(this: &'this paceline::Mesh) -> &'this paceline::Group { <paceline::Mesh>::data(this) } };
const _: () = { fn check<'this>(this: &'this paceline::Mesh) -> &'this paceline::Group { <paceline::Mesh>::embedding(this) } };
const _: () = { fn check(this: &paceline::Mesh) -> paceline::Layout { <paceline::Mesh>::layout(this) } };
const _: () = { fn check<T, E>(layout: paceline::Layout, process: paceline::Process, device: &paceline::Device, meeting: &paceline::Meeting, work: impl FnOnce(&paceline::Mesh) -> paceline::Result<T, E>) -> paceline::Result<T, E> where E: From<paceline::Error> + std::fmt::Display { <paceline::Mesh>::on_processes::<T, E>(layout, process, device, meeting, work) } };
const _: () = { fn check<T, E>(layout: paceline::Layout, work: impl Fn(&paceline::Mesh) -> paceline::Result<T, E> + Sync) -> paceline::Result<Vec<T>, E> where T: Send, E: From<paceline::Error> + std::fmt::Display + Send { <paceline::Mesh>::on_threads::<T, E>(layout, work) } };
const _: () = { fn check<T, E>(layout: paceline::Layout, timeout: std::time::Duration, work: impl Fn(&paceline::Mesh) -> paceline::Result<T, E> + Sync) -> paceline::Result<Vec<T>, E> where T: Send, E: From<paceline::Error> + std::fmt::Display + Send { <paceline::Mesh>::on_threads_within::<T, E>(layout, timeout, work) } };
const _: () = { fn check<'this>(this: &'this paceline::Mesh) -> &'this paceline::Group { <paceline::Mesh>::pipeline(this) } };
const _: () = { fn check() -> paceline::Mesh { <paceline::Mesh>::single() } };
const _: () = { fn check<'this>(this: &'this paceline::Mesh) -> &'this paceline::Group { <paceline::Mesh>::tensor(this) } };
const _: () = { fn check<'this>(this: &'this paceline::Mesh) -> &'this paceline::Group { <paceline::Mesh>::world(this) } };
const _: () = { fn check() { fn implements<T: ?Sized + Send + Sync + Unpin + std::fmt::Debug>() {} implements::<paceline::Optimizer>() } };
const _: () = { fn check(parameters: Vec<paceline::Parameter>, config: paceline::OptimizerConfig, mesh: &paceline::Mesh) -> paceline::Result<paceline::Optimizer> { <paceline::Optimizer>::distributed(parameters, config, mesh) } };
const _: () = { fn check(this: &paceline::Optimizer) -> paceline::Result<Vec<paceline::Tensor>> { <paceline::Optimizer>::gradients(this) } };
const _: () = { fn check(this: &paceline::Optimizer) -> f32 { <paceline::Optimizer>::loss_scale(this) } };
const _: () = { fn check(parameters: Vec<paceline::Parameter>, config: paceline::OptimizerConfig) -> paceline::Result<paceline::Optimizer> { <paceline::Optimizer>::new(parameters, config) } };
const _: () = { fn check(this: &paceline::Optimizer, loss: &paceline::Tensor) -> paceline::Result<paceline::Tensor> { <paceline::Optimizer>::scaled(this, loss) } };
const _: () = { fn check(this: &mut paceline::Optimizer, learning_rate: f64) -> paceline::Result<()> { <paceline::Optimizer>::set_learning_rate(this, learning_rate) } };
const _: () = { fn check(this: &mut paceline::Optimizer) -> paceline::Result<paceline::Step> { <paceline::Optimizer>::step(this) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::OptimizerConfig>() } };
const _: () = { fn check(learning_rate: f64) -> paceline::OptimizerConfig { <paceline::OptimizerConfig>::adam(learning_rate) } };
const _: () = { fn check(learning_rate: f64) -> paceline::OptimizerConfig { <paceline::OptimizerConfig>::adamw(learning_rate) } };
const _: () = { fn check(this: paceline::OptimizerConfig, first: f64, second: f64) -> paceline::OptimizerConfig { <paceline::OptimizerConfig>::betas(this, first, second) } };
const _: () = { fn check(this: paceline::OptimizerConfig, clip_norm: f64) -> paceline::OptimizerConfig { <paceline::OptimizerConfig>::clip_norm(this, clip_norm) } };
const _: () = { fn check(this: paceline::OptimizerConfig, decays_vectors: bool) -> paceline::OptimizerConfig { <paceline::OptimizerConfig>::decay_vectors(this, decays_vectors) } };
const _: () = { fn check(this: paceline::OptimizerConfig, epsilon: f64) -> paceline::OptimizerConfig { <paceline::OptimizerConfig>::epsilon(this, epsilon) } };
const _: () = { fn check(this: paceline::OptimizerConfig, initial_scale: f32) -> paceline::OptimizerConfig { <paceline::OptimizerConfig>::loss_scaling(this, initial_scale) } };
const _: () = { fn check(this: paceline::OptimizerConfig, momentum: f64) -> paceline::OptimizerConfig { <paceline::OptimizerConfig>::momentum(this, momentum) } };
const _: () = { fn check(learning_rate: f64) -> paceline::OptimizerConfig { <paceline::OptimizerConfig>::sgd(learning_rate) } };
const _: () = { fn check(this: paceline::OptimizerConfig, skips_non_finite: bool) -> paceline::OptimizerConfig { <paceline::OptimizerConfig>::skip_non_finite(this, skips_non_finite) } };
const _: () = { fn check(this: paceline::OptimizerConfig, weight_decay: f64) -> paceline::OptimizerConfig { <paceline::OptimizerConfig>::weight_decay(this, weight_decay) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + std::fmt::Debug>() {} implements::<paceline::Parameter>() } };
const _: () = { fn check(this: &paceline::Parameter) { <paceline::Parameter>::clear_gradient(this) } };
const _: () = { fn check<'this>(this: &'this paceline::Parameter) -> &'this paceline::Device { <paceline::Parameter>::device(this) } };
const _: () = { fn check(this: &paceline::Parameter) -> paceline::DType { <paceline::Parameter>::dtype(this) } };
const _: () = { fn check(this: &paceline::Parameter) -> paceline::Result<Option<paceline::Tensor>> { <paceline::Parameter>::gradient(this) } };
const _: () = { fn check(this: &paceline::Parameter) -> bool { <paceline::Parameter>::is_trainable(this) } };
const _: () = { fn check(this: &paceline::Parameter, values: &paceline::Tensor) -> paceline::Result<()> { <paceline::Parameter>::set(this, values) } };
const _: () = { fn check(this: &paceline::Parameter, trainable: bool) { <paceline::Parameter>::set_trainable(this, trainable) } };
const _: () = { fn check<'this>(this: &'this paceline::Parameter) -> &'this [usize] { <paceline::Parameter>::shape(this) } };
const _: () = { fn check(this: &paceline::Parameter) -> paceline::Result<paceline::Tensor> { <paceline::Parameter>::tensor(this) } };
const _: () = { fn check(this: &paceline::Parameter) -> paceline::Result<paceline::Tensor> { <paceline::Parameter>::weights(this) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::Process>() } };
const _: () = { fn check() -> paceline::Result<Option<paceline::Process>> { <paceline::Process>::from_environment() } };
const _: () = { fn check(rank: usize) -> Vec<(&'static str, String)> { <paceline::Process>::shared_gpu_variables(rank) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::Reduce>() } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::Slot>() } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Default + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::StateDict>() } };
const _: () = { fn check(this: &paceline::StateDict, name: &str, device: &paceline::Device) -> paceline::Result<paceline::Tensor> { <paceline::StateDict>::get(this, name, device) } };
const _: () = { fn check(this: &mut paceline::StateDict, name: &str, tensor: &paceline::Tensor) -> paceline::Result<()> { <paceline::StateDict>::insert(this, name, tensor) } };
const _: () = { fn check(path: impl AsRef<std::path::Path>) -> paceline::Result<paceline::StateDict> { <paceline::StateDict>::load(path) } };
const _: () = { fn check<'this>(this: &'this paceline::StateDict) -> impl Iterator<Item = &'this str> { <paceline::StateDict>::names(this) } };
const _: () = { fn check(this: &mut paceline::StateDict, name: &str) -> bool { <paceline::StateDict>::remove(this, name) } };
const _: () = { fn check(this: &paceline::StateDict, path: impl AsRef<std::path::Path>) -> paceline::Result<()> { <paceline::StateDict>::save(this, path) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Copy + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::Step>() } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + paceline::Outputs + std::fmt::Debug>() {} implements::<paceline::Tensor>() } };
const _: () = { fn check(this: &paceline::Tensor, other: &paceline::Tensor) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::add(this, other) } };
const _: () = { fn check(this: &paceline::Tensor) -> paceline::Result<()> { <paceline::Tensor>::backward(this) } };
const _: () = { fn check(this: &paceline::Tensor, gradient: &paceline::Tensor) -> paceline::Result<()> { <paceline::Tensor>::backward_with(this, gradient) } };
const _: () = { fn check(parts: &[paceline::Tensor], axis: usize) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::concatenate(parts, axis) } };
const _: () = { fn check(this: &paceline::Tensor, targets: &paceline::Tensor, reduce: paceline::Reduce) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::cross_entropy(this, targets, reduce) } };
const _: () = { fn check(this: &paceline::Tensor) -> paceline::Tensor { <paceline::Tensor>::detach(this) } };
const _: () = { fn check(this: &paceline::Tensor) -> paceline::Device { <paceline::Tensor>::device(this) } };
const _: () = { fn check(this: &paceline::Tensor, other: &paceline::Tensor) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::div(this, other) } };
const _: () = { fn check(this: &paceline::Tensor) -> paceline::DType { <paceline::Tensor>::dtype(this) } };
const _: () = { fn check(this: &paceline::Tensor) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::exp(this) } };
const _: () = { fn check(device: &paceline::Device, shape: &[usize], ids: &[i32]) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::from_ids(device, shape, ids) } };
const _: () = { fn check(device: &paceline::Device, shape: &[usize], value: f32) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::full(device, shape, value) } };
const _: () = { fn check(this: &paceline::Tensor) -> Option<paceline::Tensor> { <paceline::Tensor>::gradient(this) } };
const _: () = { fn check(this: &paceline::Tensor) -> bool { <paceline::Tensor>::is_empty(this) } };
const _: () = { fn check(this: &paceline::Tensor) -> bool { <paceline::Tensor>::is_tracked(this) } };
const _: () = { fn check(this: &paceline::Tensor) -> paceline::Result<f32> { <paceline::Tensor>::item(this) } };
const _: () = { fn check(this: &paceline::Tensor, context: &paceline::Context) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::join_tokens(this, context) } };
const _: () = { fn check(this: &paceline::Tensor) -> usize { <paceline::Tensor>::len(this) } };
const _: () = { fn check(this: &paceline::Tensor) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::log(this) } };
const _: () = { fn check(this: &paceline::Tensor, right: &paceline::Tensor) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::matmul(this, right) } };
const _: () = { fn check(this: &paceline::Tensor) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::mean(this) } };
const _: () = { fn check(this: &paceline::Tensor, axis: usize) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::mean_along(this, axis) } };
const _: () = { fn check(this: &paceline::Tensor, other: &paceline::Tensor) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::mul(this, other) } };
const _: () = { fn check(this: &paceline::Tensor, axis: usize, range: std::ops::Range<usize>) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::narrow(this, axis, range) } };
const _: () = { fn check(device: &paceline::Device, shape: &[usize], values: &[f32]) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::new(device, shape, values) } };
const _: () = { fn check(device: &paceline::Device, shape: &[usize], seed: u64) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::normal(device, shape, seed) } };
const _: () = { fn check(this: &paceline::Tensor, shape: &[usize]) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::reshape(this, shape) } };
const _: () = { fn check(this: &paceline::Tensor, factor: f32) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::scale(this, factor) } };
const _: () = { fn check<'this>(this: &'this paceline::Tensor) -> &'this [usize] { <paceline::Tensor>::shape(this) } };
const _: () = { fn check(this: &paceline::Tensor, addend: f32) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::shift(this, addend) } };
const _: () = { fn check(this: &paceline::Tensor, context: &paceline::Context) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::split_tokens(this, context) } };
const _: () = { fn check(this: &paceline::Tensor) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::sqrt(this) } };
const _: () = { fn check(this: &paceline::Tensor, target: &paceline::Tensor, reduce: paceline::Reduce) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::squared_error(this, target, reduce) } };
const _: () = { fn check(this: &paceline::Tensor, other: &paceline::Tensor) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::sub(this, other) } };
const _: () = { fn check(this: &paceline::Tensor) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::sum(this) } };
const _: () = { fn check(this: &paceline::Tensor, axis: usize) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::sum_along(this, axis) } };
const _: () = { fn check(this: &paceline::Tensor) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::tanh(this) } };
const _: () = { fn check(this: &paceline::Tensor, device: &paceline::Device) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::to_device(this, device) } };
const _: () = { fn check(this: &paceline::Tensor, dtype: paceline::DType) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::to_dtype(this, dtype) } };
const _: () = { fn check(this: &paceline::Tensor) -> paceline::Result<Vec<i32>> { <paceline::Tensor>::to_ids(this) } };
const _: () = { fn check(this: &paceline::Tensor) -> paceline::Result<Vec<f32>> { <paceline::Tensor>::to_vec(this) } };
const _: () = { fn check(this: &paceline::Tensor) -> paceline::Tensor { <paceline::Tensor>::tracked(this) } };
const _: () = { fn check(this: &paceline::Tensor, first: usize, second: usize) -> paceline::Result<paceline::Tensor> { <paceline::Tensor>::transpose(this, first, second) } };
const _: () = { fn check() { fn implements<T: ?Sized + paceline::nn::Layer + paceline::nn::Module>() {} implements::<Box<dyn paceline::nn::Layer>>() } };
const _: () = { fn check<A: paceline::Outputs, B: paceline::Outputs>() { fn implements<T: ?Sized + paceline::Outputs>() {} implements::<(A, B)>() } };
const _: () = { fn check<M: paceline::nn::Module + Clone>() { fn implements<T: ?Sized + paceline::nn::Module>() {} implements::<Option<M>>() } };
const _: () = { fn check<M: paceline::nn::Module + Clone>() { fn implements<T: ?Sized + paceline::nn::Module>() {} implements::<Vec<M>>() } };
const _: () = { fn check<T: paceline::Outputs, const N: usize>() { fn implements<T: ?Sized + paceline::Outputs>() {} implements::<[T; N]>() } };
const _: () = { fn check<T: paceline::Outputs>() { fn implements<T: ?Sized + paceline::Outputs>() {} implements::<Vec<T>>() } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + paceline::nn::Layer + paceline::nn::Module + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::nn::Activation>() } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + paceline::nn::Layer + paceline::nn::Module + std::fmt::Debug>() {} implements::<paceline::nn::Attention>() } };
const _: () = { fn check(this: &paceline::nn::Attention, input: &paceline::Tensor, mask: &paceline::Tensor, context: &mut paceline::Context) -> paceline::Result<paceline::Tensor> { <paceline::nn::Attention>::forward_masked(this, input, mask, context) } };
const _: () = { fn check(init: &mut paceline::nn::Init, config: &paceline::nn::AttentionConfig) -> paceline::Result<paceline::nn::Attention> { <paceline::nn::Attention>::new(init, config) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + std::fmt::Debug>() {} implements::<paceline::nn::AttentionConfig>() } };
const _: () = { fn check(width: usize, heads: usize) -> paceline::nn::AttentionConfig { <paceline::nn::AttentionConfig>::new(width, heads) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + paceline::nn::Layer + paceline::nn::Module + std::fmt::Debug>() {} implements::<paceline::nn::Block>() } };
const _: () = { fn check(this: &paceline::nn::Block, input: &paceline::Tensor, mask: &paceline::Tensor, context: &mut paceline::Context) -> paceline::Result<paceline::Tensor> { <paceline::nn::Block>::forward_masked(this, input, mask, context) } };
const _: () = { fn check(init: &mut paceline::nn::Init, config: &paceline::nn::BlockConfig) -> paceline::Result<paceline::nn::Block> { <paceline::nn::Block>::new(init, config) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + std::fmt::Debug>() {} implements::<paceline::nn::BlockConfig>() } };
const _: () = { fn check(width: usize, heads: usize) -> paceline::nn::BlockConfig { <paceline::nn::BlockConfig>::new(width, heads) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Copy + Default + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::nn::BlockRecompute>() } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Copy + Send + Sync + Unpin + paceline::nn::Layer + paceline::nn::Module + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::nn::Dropout>() } };
const _: () = { fn check(probability: f32) -> paceline::nn::Dropout { <paceline::nn::Dropout>::new(probability) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + paceline::nn::Layer + paceline::nn::Module + std::fmt::Debug>() {} implements::<paceline::nn::Embedding>() } };
const _: () = { fn check(init: &mut paceline::nn::Init, vocabulary: usize, width: usize) -> paceline::Result<paceline::nn::Embedding> { <paceline::nn::Embedding>::new(init, vocabulary, width) } };
const _: () = { fn check(this: &paceline::nn::Embedding) -> paceline::nn::Linear { <paceline::nn::Embedding>::tied_linear(this) } };
const _: () = { fn check<'this>(this: &'this paceline::nn::Embedding) -> &'this paceline::Parameter { <paceline::nn::Embedding>::weight(this) } };
const _: () = { fn check(this: paceline::nn::Embedding, row: usize) -> paceline::nn::Embedding { <paceline::nn::Embedding>::with_padding_row(this, row) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + std::fmt::Debug>() {} implements::<paceline::nn::Init>() } };
const _: () = { fn check(this: paceline::nn::Init, dtype: paceline::DType) -> paceline::nn::Init { <paceline::nn::Init>::dtype(this, dtype) } };
const _: () = { fn check(this: paceline::nn::Init, fp8: bool) -> paceline::nn::Init { <paceline::nn::Init>::fp8(this, fp8) } };
const _: () = { fn check(device: &paceline::Device, seed: u64) -> paceline::nn::Init { <paceline::nn::Init>::new(device, seed) } };
const _: () = { fn check(this: &mut paceline::nn::Init, shape: &[usize], start: paceline::nn::Start) -> paceline::Result<paceline::Parameter> { <paceline::nn::Init>::parameter(this, shape, start) } };
const _: () = { fn check(this: &paceline::nn::Init, name: &str) -> paceline::nn::Init { <paceline::nn::Init>::scope(this, name) } };
const _: () = { fn check(this: paceline::nn::Init, tensor: &paceline::Group) -> paceline::nn::Init { <paceline::nn::Init>::sequence_parallel(this, tensor) } };
const _: () = { fn check(this: paceline::nn::Init, tensor: &paceline::Group) -> paceline::nn::Init { <paceline::nn::Init>::tensor_parallel(this, tensor) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + paceline::nn::Layer + paceline::nn::Module + std::fmt::Debug>() {} implements::<paceline::nn::Linear>() } };
const _: () = { fn check<'this>(this: &'this paceline::nn::Linear) -> Option<&'this paceline::Parameter> { <paceline::nn::Linear>::bias(this) } };
const _: () = { fn check(init: &mut paceline::nn::Init, inputs: usize, outputs: usize) -> paceline::Result<paceline::nn::Linear> { <paceline::nn::Linear>::column(init, inputs, outputs) } };
const _: () = { fn check(init: &mut paceline::nn::Init, inputs: usize, outputs: usize) -> paceline::Result<paceline::nn::Linear> { <paceline::nn::Linear>::new(init, inputs, outputs) } };
const _: () = { fn check(init: &mut paceline::nn::Init, inputs: usize, outputs: usize) -> paceline::Result<paceline::nn::Linear> { <paceline::nn::Linear>::row(init, inputs, outputs) } };
const _: () = { fn check(this: &paceline::nn::Linear, weight: &paceline::Fp8Tensor) -> paceline::Result<()> { <paceline::nn::Linear>::set_weight_fp8(this, weight) } };
const _: () = { fn check<'this>(this: &'this paceline::nn::Linear) -> &'this paceline::Parameter { <paceline::nn::Linear>::weight(this) } };
const _: () = { fn check(this: paceline::nn::Linear) -> paceline::nn::Linear { <paceline::nn::Linear>::without_bias(this) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::nn::Mlp>() } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + paceline::nn::Layer + paceline::nn::Module + std::fmt::Debug>() {} implements::<paceline::nn::Norm>() } };
const _: () = { fn check<'this>(this: &'this paceline::nn::Norm) -> Option<&'this paceline::Parameter> { <paceline::nn::Norm>::bias(this) } };
const _: () = { fn check(init: &mut paceline::nn::Init, kind: paceline::nn::NormKind, width: usize, epsilon: f32) -> paceline::Result<paceline::nn::Norm> { <paceline::nn::Norm>::new(init, kind, width, epsilon) } };
const _: () = { fn check<'this>(this: &'this paceline::nn::Norm) -> &'this paceline::Parameter { <paceline::nn::Norm>::weight(this) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::nn::NormKind>() } };
const _: () = { fn check<L: Clone>() { fn implements<T: ?Sized + Clone>() {} implements::<paceline::nn::Recomputed<L>>() } };
const _: () = { fn check<L: paceline::nn::Layer + Clone>() { fn implements<T: ?Sized + paceline::nn::Layer>() {} implements::<paceline::nn::Recomputed<L>>() } };
const _: () = { fn check<L: paceline::nn::Module + Clone>() { fn implements<T: ?Sized + paceline::nn::Module>() {} implements::<paceline::nn::Recomputed<L>>() } };
const _: () = { fn check<L: std::fmt::Debug>() { fn implements<T: ?Sized + std::fmt::Debug>() {} implements::<paceline::nn::Recomputed<L>>() } };
const _: () = { fn check<L>() where L: Send { fn implements<T: ?Sized + Send>() {} implements::<paceline::nn::Recomputed<L>>() } };
const _: () = { fn check<L>() where L: Sync { fn implements<T: ?Sized + Sync>() {} implements::<paceline::nn::Recomputed<L>>() } };
const _: () = { fn check<L>() where L: Unpin { fn implements<T: ?Sized + Unpin>() {} implements::<paceline::nn::Recomputed<L>>() } };
const _: () = { fn check<L>() where L: std::panic::RefUnwindSafe { fn implements<T: ?Sized + std::panic::RefUnwindSafe>() {} implements::<paceline::nn::Recomputed<L>>() } };
const _: () = { fn check<L>() where L: std::panic::UnwindSafe { fn implements<T: ?Sized + std::panic::UnwindSafe>() {} implements::<paceline::nn::Recomputed<L>>() } };
const _: () = { fn check<L>(layer: L) -> paceline::nn::Recomputed<L> { <paceline::nn::Recomputed<L>>::new(layer) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + std::fmt::Debug>() {} implements::<paceline::nn::Rotary>() } };
const _: () = { fn check(device: &paceline::Device, frequencies: &[f32], positions: usize) -> paceline::Result<paceline::nn::Rotary> { <paceline::nn::Rotary>::new(device, frequencies, positions) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Default + Send + Sync + Unpin + paceline::nn::Layer + paceline::nn::Module + std::fmt::Debug>() {} implements::<paceline::nn::Sequential>() } };
const _: () = { fn check<'this>(this: &'this paceline::nn::Sequential) -> &'this [Box<dyn paceline::nn::Layer>] { <paceline::nn::Sequential>::layers(this) } };
const _: () = { fn check() -> paceline::nn::Sequential { <paceline::nn::Sequential>::new() } };
const _: () = { fn check(this: paceline::nn::Sequential, layer: impl paceline::nn::Layer + 'static) -> paceline::nn::Sequential { <paceline::nn::Sequential>::then(this, layer) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Copy + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::nn::Start>() } };
const _: () = { fn check(this: &mut paceline::nn::Visitor<'_>, tensor: &mut paceline::Tensor) { <paceline::nn::Visitor<'_>>::constant(this, tensor) } };
const _: () = { fn check<M: paceline::nn::Module + ?Sized>(this: &mut paceline::nn::Visitor<'_>, name: impl std::fmt::Display, module: &mut M) { <paceline::nn::Visitor<'_>>::module::<M>(this, name, module) } };
const _: () = { fn check(this: &mut paceline::nn::Visitor<'_>, name: &str, parameter: &mut paceline::Parameter) { <paceline::nn::Visitor<'_>>::parameter(this, name, parameter) } };
const _: () = { fn check<'a>() { fn implements<T: ?Sized + Unpin>() {} implements::<paceline::nn::Visitor<'a>>() } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + paceline::nn::Layer + paceline::nn::Module + std::fmt::Debug>() {} implements::<paceline::pipeline::Pipe>() } };
const _: () = { fn check(model: paceline::nn::Sequential, balance: &[usize], devices: &[paceline::Device], chunks: usize) -> paceline::Result<paceline::pipeline::Pipe> { <paceline::pipeline::Pipe>::new(model, balance, devices, chunks) } };
const _: () = { fn check(this: paceline::pipeline::Pipe, recompute: paceline::pipeline::Recompute) -> paceline::pipeline::Pipe { <paceline::pipeline::Pipe>::recompute(this, recompute) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Send + Sync + Unpin + std::fmt::Debug>() {} implements::<paceline::pipeline::Pipeline>() } };
const _: () = { fn check<L: paceline::nn::Layer>(this: &paceline::pipeline::Pipeline, stages: &[L], inputs: &[paceline::Tensor], context: &mut paceline::Context, criterion: impl FnMut(&[paceline::Tensor], std::ops::Range<usize>) -> paceline::Result<paceline::Tensor>) -> paceline::Result<Option<paceline::Tensor>> { <paceline::pipeline::Pipeline>::evaluate::<L>(this, stages, inputs, context, criterion) } };
const _: () = { fn check(this: paceline::pipeline::Pipeline, micro_batches: usize) -> paceline::pipeline::Pipeline { <paceline::pipeline::Pipeline>::micro_batches(this, micro_batches) } };
const _: () = { fn check(mesh: &paceline::Mesh, device: &paceline::Device, schedule: paceline::pipeline::Schedule, stages_per_rank: usize) -> paceline::Result<paceline::pipeline::Pipeline> { <paceline::pipeline::Pipeline>::new(mesh, device, schedule, stages_per_rank) } };
const _: () = { fn check(this: paceline::pipeline::Pipeline, recompute: paceline::pipeline::Recompute) -> paceline::pipeline::Pipeline { <paceline::pipeline::Pipeline>::recompute(this, recompute) } };
const _: () = { fn check(this: &paceline::pipeline::Pipeline) -> paceline::pipeline::StageMap { <paceline::pipeline::Pipeline>::stage_map(this) } };
const _: () = { fn check(this: &paceline::pipeline::Pipeline) -> impl std::iter::ExactSizeIterator<Item = paceline::pipeline::Stage> + use<> { <paceline::pipeline::Pipeline>::stages(this) } };
const _: () = { fn check<L: paceline::nn::Layer>(this: &paceline::pipeline::Pipeline, stages: &[L], inputs: &[paceline::Tensor], context: &mut paceline::Context, criterion: impl FnMut(&[paceline::Tensor], std::ops::Range<usize>) -> paceline::Result<paceline::Tensor>) -> paceline::Result<Option<paceline::Tensor>> { <paceline::pipeline::Pipeline>::step::<L>(this, stages, inputs, context, criterion) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Copy + Eq + Ord + PartialEq + PartialOrd + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::pipeline::Rank>() } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::pipeline::Recompute>() } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Copy + Default + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::panic::RefUnwindSafe + std::panic::UnwindSafe + std::str::FromStr<Err: std::error::Error + Send + Sync + 'static>>() {} implements::<paceline::pipeline::Schedule>() } };
const _: () = { fn check(this: paceline::pipeline::Schedule) -> &'static str { <paceline::pipeline::Schedule>::name(this) } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Copy + Eq + Ord + PartialEq + PartialOrd + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::pipeline::Stage>() } };
const _: () = { fn check() { fn implements<T: ?Sized + Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::hash::Hash + std::panic::RefUnwindSafe + std::panic::UnwindSafe>() {} implements::<paceline::pipeline::StageMap>() } };
const _: () = { fn check(this: paceline::pipeline::StageMap) -> paceline::pipeline::Stage { <paceline::pipeline::StageMap>::first(this) } };
const _: () = { fn check(this: paceline::pipeline::StageMap) -> paceline::pipeline::Stage { <paceline::pipeline::StageMap>::last(this) } };
const _: () = { fn check(this: paceline::pipeline::StageMap, stage: paceline::pipeline::Stage) -> paceline::pipeline::Rank { <paceline::pipeline::StageMap>::rank_of(this, stage) } };
const _: () = { fn check(this: paceline::pipeline::StageMap) -> usize { <paceline::pipeline::StageMap>::ranks(this) } };
const _: () = { fn check(this: paceline::pipeline::StageMap) -> usize { <paceline::pipeline::StageMap>::stages(this) } };
const _: () = { fn check(this: paceline::pipeline::StageMap, rank: paceline::pipeline::Rank) -> impl std::iter::ExactSizeIterator<Item = paceline::pipeline::Stage> + Clone { <paceline::pipeline::StageMap>::stages_of(this, rank) } };
const _: () = { fn check(this: paceline::pipeline::StageMap) -> usize { <paceline::pipeline::StageMap>::stages_per_rank(this) } };
