format: statevar-model
version: 1
weights: true
model:
  $module: statevar.Module
  of_nnx:
    $nnx: flax.nnx.Sequential
    $data: [_pytree__state, layers]
    $training: true
    layers:
      $nnx: flax.nnx.List
      $data: ["0", "1", "2", _pytree__state]
      $training: true
      _length: 3
      "0":
        $nnx: flax.nnx.Linear
        $data: [_pytree__state, bias, kernel]
        kernel:
          $variable: statevar.TrainVar
          $shape: [4, 2]
          $dtype: float32
          nnx_type: {$class: flax.nnx.Param}
          _nnx_metadata:
            hijax: false
            ref: false
            eager_sharding: true
            $order: [hijax, ref, eager_sharding]
          $order: [nnx_type, _nnx_metadata]
          $value:
          - [0.5350889, -0.48486355]
          - [-0.4022262, -0.61925626]
          - [-0.46665004, 0.31773907]
          - [0.38944173, -0.54608804]
        bias:
          $variable: statevar.TrainVar
          $shape: [2]
          $dtype: float32
          nnx_type: {$class: flax.nnx.Param}
          _nnx_metadata:
            hijax: false
            ref: false
            eager_sharding: true
            $order: [hijax, ref, eager_sharding]
          $order: [nnx_type, _nnx_metadata]
          $value: [0.0, 0.0]
        in_features: 4
        out_features: 2
        use_bias: true
        dtype: null
        param_dtype: {$class: jax.numpy.float32}
        precision: null
        dot_general: {$function: jax.lax.dot_general}
        promote_dtype: {$function: flax.nnx.nn.dtypes.promote_dtype}
        preferred_element_type: null
        $order: [kernel, bias, in_features, out_features, use_bias, dtype, param_dtype, precision, dot_general,
          promote_dtype, preferred_element_type]
      "1":
        $nnx: flax.nnx.BatchNorm
        $data: [_pytree__state, bias, mean, scale, var]
        $training: true
        mean:
          $variable: statevar.Variable
          $shape: [2]
          $dtype: float32
          $ready_to_trace: true
          nnx_type: {$class: flax.nnx.BatchStat}
          _nnx_metadata:
            hijax: false
            ref: false
            eager_sharding: true
            $order: [hijax, ref, eager_sharding]
          $order: [nnx_type, _nnx_metadata]
          $value: [0.0, 0.0]
        var:
          $variable: statevar.Variable
          $shape: [2]
          $dtype: float32
          $ready_to_trace: true
          nnx_type: {$class: flax.nnx.BatchStat}
          _nnx_metadata:
            hijax: false
            ref: false
            eager_sharding: true
            $order: [hijax, ref, eager_sharding]
          $order: [nnx_type, _nnx_metadata]
          $value: [1.0, 1.0]
        scale:
          $variable: statevar.TrainVar
          $shape: [2]
          $dtype: float32
          nnx_type: {$class: flax.nnx.Param}
          _nnx_metadata:
            hijax: false
            ref: false
            eager_sharding: true
            $order: [hijax, ref, eager_sharding]
          $order: [nnx_type, _nnx_metadata]
          $value: [1.0, 1.0]
        bias:
          $variable: statevar.TrainVar
          $shape: [2]
          $dtype: float32
          nnx_type: {$class: flax.nnx.Param}
          _nnx_metadata:
            hijax: false
            ref: false
            eager_sharding: true
            $order: [hijax, ref, eager_sharding]
          $order: [nnx_type, _nnx_metadata]
          $value: [0.0, 0.0]
        num_features: 2
        use_running_average: false
        axis: -1
        momentum: 0.99
        epsilon: 1.0e-05
        dtype: null
        param_dtype: {$class: jax.numpy.float32}
        use_bias: true
        use_scale: true
        axis_name: null
        axis_index_groups: null
        use_fast_variance: true
        promote_dtype: {$function: flax.nnx.nn.dtypes.promote_dtype}
        $order: [mean, var, scale, bias, num_features, use_running_average, axis, momentum, epsilon, dtype,
          param_dtype, use_bias, use_scale, axis_name, axis_index_groups, use_fast_variance, promote_dtype]
        $floats: [momentum, epsilon]
      "2":
        $nnx: flax.nnx.Dropout
        $data: [_pytree__state, rngs]
        $training: true
        rate: 0.5
        broadcast_dims:
          $tuple: []
        deterministic: false
        rng_collection: dropout
        rngs:
          $nnx: flax.nnx.RngStream
          $data: [_pytree__state, count, key]
          tag: default
          key:
            $variable: statevar.RandomState
            $shape: []
            $dtype: key<fry>
            $ready_to_trace: true
            nnx_type: {$class: flax.nnx.RngKey}
            _nnx_metadata:
              tag: default
              hijax: false
              ref: false
              eager_sharding: true
              $order: [tag, hijax, ref, eager_sharding]
            $order: [nnx_type, _nnx_metadata]
            $value: [2285895361, 433833334]
          count:
            $variable: statevar.Variable
            $shape: []
            $dtype: uint32
            $ready_to_trace: true
            nnx_type: {$class: flax.nnx.RngCount}
            _nnx_metadata:
              tag: default
              hijax: false
              ref: false
              eager_sharding: true
              $order: [tag, hijax, ref, eager_sharding]
            $order: [nnx_type, _nnx_metadata]
            $value: 0
          $order: [tag, key, count]
        $order: [rate, broadcast_dims, deterministic, rng_collection, rngs]
        $floats: [rate]
      $order: [_length, "0", "1", "2"]
  of_linen:
    $from_linen:
      $linen: flax.linen.Sequential
      layers:
      - $linen: flax.linen.Dense
        features: 2
        use_bias: true
        dtype: null
        param_dtype: {$class: jax.numpy.float32}
        precision: null
        kernel_init:
          $call: jax.nn.initializers.variance_scaling
          scale: 1.0
          mode: fan_in
          distribution: truncated_normal
          in_axis: -2
          out_axis: -1
          batch_axis:
            $tuple: []
          $order: [scale, mode, distribution, in_axis, out_axis, batch_axis]
          $floats: [scale]
        bias_init: {$function: jax.nn.initializers.zeros}
        promote_dtype: {$function: flax.linen.dtypes.promote_dtype}
        dot_general: null
        dot_general_cls: null
        name: null
        $order: [features, use_bias, dtype, param_dtype, precision, kernel_init, bias_init, promote_dtype,
          dot_general, dot_general_cls, name]
      - {$function: jax.nn.relu}
      name: null
      $order: [layers, name]
    $collections: [params]
    $mode: null
    rngs:
      dropout:
        $variable: statevar.RandomState
        $shape: []
        $dtype: key<fry>
        $value: [0, 0]
    params:
      layers_0:
        kernel:
          $variable: statevar.TrainVar
          $shape: [4, 2]
          $dtype: float32
          $value:
          - [0.949405, 0.84432775]
          - [-0.22327937, -0.5773909]
          - [-0.14516246, -0.55940074]
          - [-0.18528977, -0.4595309]
        bias:
          $variable: statevar.TrainVar
          $shape: [2]
          $dtype: float32
          $value: [0.0, 0.0]
        $order: [kernel, bias]
    $order: [rngs, params]
  $order: [of_nnx, of_linen]
# Text needs quotes in: _length, axis, axis_index_groups, axis_name, bias_init, deterministic, dot_general, dot_general_cls, dtype, eager_sharding, features, hijax, in_axis, in_features, kernel_init, layers, name, nnx_type, num_features, out_axis, out_features, param_dtype, precision, preferred_element_type, promote_dtype, ref, use_bias, use_fast_variance, use_running_average, use_scale
