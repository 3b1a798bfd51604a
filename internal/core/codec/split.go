package codec

import (
	"fmt"

	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

// EncodeSplit encodes the data of an OpSplit, which is also that of its entry.
func EncodeSplit(child shard.ID, params []byte) []byte {
	return marshal(&wire.Split{Child: uint64(child), Params: params})
}

// DecodeSplit reverses EncodeSplit.
func DecodeSplit(b []byte) (child shard.ID, params []byte, err error) {
	var w wire.Split
	if err = unmarshal(b, &w); err == nil && w.GetChild() == 0 {
		err = fmt.Errorf("%w: a split names no child", ErrMalformed)
	}
	return shard.ID(w.GetChild()), w.GetParams(), err
}
