//! Keys of a `quantization_config` that are known to change nothing in how the weights are read.

/// In the object itself, and in a rule for some modules. Tools copy each other's, so any method may have any of them.
const SETTINGS: [&str; 5] = [
    // Who made it.
    "autoround_version global_compression_ratio meta method model_file_base_name model_name_or_path producer provider \
     quantization_status version",
    // How it was calibrated.
    "act_group_aware amp batch_size cache_block_outputs damp_auto_increment damp_percent dataset disable_opt_rtn \
     enable_alg_ext enable_full_range enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input fixed_by_user \
     gradient_accumulate_steps hyb_act in_blocks iters low_cpu_mem_usage low_gpu_mem_usage lr minmax_lr model_seqlen \
     module_name_preceding_first_block mse n_samples nsamples pad_token_id seed seqlen static_groups tokenizer \
     train_bs true_sequential use_quant_input",
    // Which kernels another engine is to use.
    "backend dequantize disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length modules_to_fuse \
     pack_impl packed_modules_mapping run_compressed use_cuda_fp16 use_exllama use_optimized_inference",
    // Activations and the cache, which are not quantised here.
    "act_bits act_data_type act_dynamic act_group_size act_per_tensor act_sym activation_scale_ub activation_scheme \
     kv_cache_deployment_supported kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version \
     kv_cache_scheme static_attention_dtype static_attention_granularity static_kv_dtype static_kv_granularity",
    // What the tensors show for themselves, and are checked for.
    "block_name_to_quantize is_checkpoint_fp8_serialized modules_to_convert q_group_size quant_block_list scale_dtype \
     supported_types to_quant_block_names w_bit weight_per_tensor zero_point",
];

/// In a group of compressed-tensors.
pub(super) const GROUP: [&str; 2] = ["input_activations", "output_activations"];

/// In such a group's `weights`.
pub(super) const WEIGHTS: [&str; 4] = ["observer", "observer_kwargs", "scale_dtype", "zp_dtype"];

pub(super) fn settings() -> impl Iterator<Item = &'static str> {
    SETTINGS.iter().flat_map(|keys| keys.split_whitespace())
}
