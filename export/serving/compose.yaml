# MODEL_DIR=/absolute/path/of/serving/model docker compose up
services:
  serving:
    image: tensorflow/serving:${SERVING_VERSION:-latest}
    platform: linux/amd64 # the only one that the image is built for
    entrypoint: [tensorflow_model_server]
    command:
      - --port=8500
      - --rest_api_port=8501
      - --model_config_file=/config/models.config
      - --enable_batching=true
      - --batching_parameters_file=/config/batching.config
    ports: # on loopback alone, since the server asks for no credentials
      - 127.0.0.1:8500:8500
      - 127.0.0.1:8501:8501
    volumes:
      - type: bind
        source: .
        target: /config
        read_only: true
      - type: bind
        source: ${MODEL_DIR:?set it to the absolute path of the folder that holds the numbered versions}
        target: /models/model
        read_only: true
