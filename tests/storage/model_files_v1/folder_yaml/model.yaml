format: statevar-model
version: 1
weights: true
model:
  $id: model
  $module: tests.storage.model_examples.Box
  numbers:
  - null
  - true
  - 7
  - {$int: "-1000000000000000000000000000000"}
  - {$float: 1.0}
  - {$float: 1.0e-05}
  - {$float: nan}
  - {$float: "-inf"}
  - $complex: [1.0, -2.0]
  texts:
  - ""
  - "1e-3"
  - "no"
  - "null"
  - "a: b # c"
  - "é\U0001F600\r\n"
  - {$str: "7aCA"}
  - {$bytes: "AP8="}
  - {$bytearray: "AAA="}
  mixed:
  - $tuple: []
  - $tuple:
    - 1
    - {$float: 2.0}
  - $set: [1, 3]
  - $frozenset: [a, b]
  - $range: [1, 9, 2]
  - $slice: [null, 3, null]
  - {$ellipsis: null}
  dicts:
  - b: 1
    a: 2.0
    $$id: 3
    $order: [b, a, $$id]
    $floats: [a]
  - $dict:
    - [1, int]
    - ["1", str]
    - - $tuple: [2, null]
      - {$ref: v}
    - - $object: tests.storage.model_examples.Config
        width: 1
        rate: 0.5
        $order: [width, rate]
        $floats: [rate]
      - 0
  others:
  - $type: collections.OrderedDict
    $dict:
    - [z, 1]
    - [a, 2]
  - $type: collections.defaultdict
    $dict:
    - - k
      - [1]
    $default: {$class: builtins.list}
  - $deque: [1, 2]
    $maxlen: 3
  paths:
  - {$path: "a/b"}
  - {$windows_path: "c:\\d"}
  - {$posix_path: "/"}
  records:
  - $namedtuple: tests.storage.model_examples.Point
    x: 1
    y: 2.0
    $floats: [y]
  - $object: tests.storage.model_examples.Config
    width: 8
    rate: 0.5
    $order: [width, rate]
    $floats: [rate]
  - $enum: tests.storage.model_examples.Phase
    $member: TRAIN
  - $enum: tests.storage.model_examples.Access
    $member: 3
  - $object: tests.storage.model_examples.Plain
    a: {$ref: v}
  types:
  - {$numpy_dtype: float64}
  - {$numpy_dtype: bfloat16}
  - {$class: jax.numpy.float32}
  - {$class: numpy.int16}
  - {$class: builtins.int}
  - {$class: tests.storage.model_examples.Box}
  arrays:
  - $scalar: float32
    $value: 0.1
  - $array: numpy
    $shape: [70]
    $dtype: int64
    $stored: "arrays/arrays/1"
  - $array: numpy
    $shape: [1]
    $dtype: "<U2"
    $value: [ab]
  - $array: jax
    $shape: [0, 2]
    $dtype: float32
    $value: []
  - $array: jax-weak
    $shape: []
    $dtype: float32
    $value: 2.0
  key:
    $array: jax
    $shape: []
    $dtype: key<fry>
    $value: [0, 5]
  functions:
  - {$function: jax.nn.relu}
  - {$function: jax.numpy.tanh}
  - {$function: tests.storage.model_examples.double}
  - $partial: {$function: tests.storage.model_examples.double}
    factor: 3
  init:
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
  v:
    $id: v
    $variable: statevar.TrainVar
    $shape: [2, 3]
    $dtype: float32
    $batch_axis: 0
    $axis_names: [batch, features]
    $stored: "weights/v"
  tagged:
    $variable: tests.storage.model_examples.Tagged
    $shape: [2]
    $dtype: int8
    $ready_to_trace: false
    note: kept
    tag:
      $enum: tests.storage.model_examples.Phase
      $member: TEST
    $order: [note, tag]
    $stored: "weights/tagged"
  rng:
    $variable: statevar.RandomState
    $shape: []
    $dtype: key<fry>
    $stored: "weights/rng"
  view:
    $view: statevar.VariableView
    $origin: {$ref: v}
    $index:
      $tuple:
      - $slice: [null, null, null]
      - $array: numpy
        $shape: [2]
        $dtype: int64
        $value: [2, 0]
  members:
  - $type: statevar.VarList
    $list:
    - {$ref: v}
  - $type: statevar.VarDict
    $dict:
    - - 0
      - {$ref: v}
  - $stack:
    - - a
      - {$ref: v}
  shared:
    $tuple:
    - $id: shared.0
      $list:
      - 1
      - {$float: 2.0}
      - three
    - {$ref: shared.0}
  child:
    $module: tests.storage.model_examples.Box
    parent: {$ref: model}
    method:
      $method: train
      $owner: {$ref: model}
    compiled:
      $transform: statevar.jit
      $of: {$function: tests.storage.model_examples.double}
      static_argnums: 1
    $order: [parent, method, compiled]
  optimizer:
    $module: statevar.Optimizer
    target: {$ref: v}
    factory: {$function: optax.sgd}
    settings:
      learning_rate: 0.1
      momentum: 0.9
      $order: [learning_rate, momentum]
      $floats: [learning_rate, momentum]
    state:
      $dict:
      - - 0
        - trace:
            $type: statevar.VarDict
            $dict:
            - - value
              - $variable: statevar.Variable
                $shape: [2, 3]
                $dtype: float32
                $axis_names: [batch, features]
                $ready_to_trace: true
                $stored: "weights/optimizer.state.0.trace.value"
    step:
      $variable: statevar.Variable
      $shape: []
      $dtype: int32
      $ready_to_trace: true
      $stored: "weights/optimizer.step"
    $order: [target, factory, settings, state, step]
  $order: [numbers, texts, mixed, dicts, others, paths, records, types, arrays, key, functions, init,
    v, tagged, rng, view, members, shared, child, optimizer]
