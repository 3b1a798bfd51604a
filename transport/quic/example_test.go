package quic_test

import (
	"context"
	"fmt"
	"io"
	"log"

	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/identity"
	"github.com/rafthost/raft-host/transport/quic"
)

func Example() {
	id := must(identity.FromKey(identity.GenerateKey()))
	a := must(quic.Listen("127.0.0.1:0", id))
	defer a.Close()
	b := must(quic.Listen("127.0.0.1:0", id))
	defer b.Close()

	out := must(a.Dial(context.Background(), b.Addr(), transport.Log))
	fmt.Fprint(out, "hello over QUIC")
	out.Close()

	in := must(b.Accept(context.Background()))
	fmt.Printf("%v: %s\n", in.Lane(), must(io.ReadAll(in)))
	// Output: log: hello over QUIC
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}
