package tcp_test

import (
	"fmt"
	"log"
	"log/slog"
	"net"

	"github.com/rafthost/raft-host/transport/identity"
	"github.com/rafthost/raft-host/transport/tcp"
)

func ExampleConfig_Listen() {
	id, err := identity.FromKey(identity.GenerateKey())
	if err != nil {
		log.Fatal(err)
	}
	t, err := tcp.Config{Logger: slog.With("host", "a")}.Listen("127.0.0.1:0", id)
	if err != nil {
		log.Fatal(err)
	}
	defer t.Close()
	ip, _, _ := net.SplitHostPort(t.Addr())
	fmt.Println("listening on", ip)
	// Output: listening on 127.0.0.1
}
