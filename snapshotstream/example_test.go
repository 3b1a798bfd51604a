package snapshotstream_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"

	"github.com/rafthost/raft-host/snapshotstream"
)

func Example() {
	receiver := snapshotstream.NewReceiver(snapshotstream.Config{})
	defer receiver.Close()
	install := func(header []byte, r io.Reader) error {
		state, err := io.ReadAll(r)
		if err != nil {
			return err
		}
		fmt.Printf("installed %s: %s\n", header, state)
		return nil
	}
	dial := func(context.Context) (io.ReadWriteCloser, error) {
		near, far := net.Pipe()
		go func() { _ = receiver.Serve(far, "host a", install) }()
		return near, nil
	}

	ctx := context.Background()
	sender := snapshotstream.NewSender(snapshotstream.Config{Compress: true})
	w, err := sender.Open(ctx, dial, []byte("index 42"))
	if err != nil {
		log.Panic(err)
	}
	defer w.Abort()
	if _, err := io.WriteString(w, "counter=7"); err != nil {
		log.Panic(err)
	}
	fmt.Println("result:", w.Close())
	// Output:
	// installed index 42: counter=7
	// result: <nil>
}
