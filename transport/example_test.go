package transport_test

import (
	"context"
	"fmt"
	"log"

	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/memory"
)

func Example() {
	var t transport.Transport
	t, err := memory.NewNetwork().Listen("a")
	if err != nil {
		log.Panic(err)
	}
	defer t.Close()
	for _, lane := range []transport.Lane{transport.Control, transport.Log, transport.Bulk} {
		if _, err := t.Dial(context.Background(), t.Addr(), lane); err != nil {
			log.Panic(err)
		}
		c, err := t.Accept(context.Background())
		if err != nil {
			log.Panic(err)
		}
		fmt.Println(c.Lane(), "from", c.RemoteAddr())
	}
	// Output:
	// control from a
	// log from a
	// bulk from a
}
