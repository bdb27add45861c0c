async_training: {enable: true}
