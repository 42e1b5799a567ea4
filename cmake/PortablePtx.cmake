# Relabels the file ${PTX}, so that every driver from CUDA 12.0 on compiles it, for any GPU from
# Volta on. nvcc writes its own version there whatever the code needs, and older drivers refuse that.
file(READ ${PTX} text)
string(REGEX REPLACE "\n\\.version [0-9.]+" "\n.version 8.0" text "${text}")
string(REGEX REPLACE "\n\\.target sm_[0-9]+" "\n.target sm_70" text "${text}")
# A hint on a load, which nvcc adds as it sees fit and version 8.0 lacks.
string(REGEX REPLACE "\n[ \t]*\\.pragma \"used_bytes_mask [0-9a-fx]+\";" "" text "${text}")
file(WRITE ${PTX} "${text}")
