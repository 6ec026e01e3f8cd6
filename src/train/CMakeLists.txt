shardwright_layer(train
  USES checkpoint data model optim
  SOURCES batch.cpp doctor.cpp front.cpp job.cpp metrics.cpp model_setup.cpp process.cpp
          run_folder.cpp run_store.cpp step.cpp trainer.cpp)
