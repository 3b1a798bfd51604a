package connlimit

import (
	"errors"
	"net"
	"testing"
)

func TestSplitOverflowsOnlyWhileTheFirstListenerIsFull(t *testing.T) {
	inner, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	first, rest := Split(inner, 1)
	type arrival struct {
		at   string
		conn net.Conn
		err  error
	}
	arrivals := make(chan arrival)
	for name, l := range map[string]net.Listener{"first": first, "rest": rest} {
		go func() {
			for {
				conn, err := l.Accept()
				if arrivals <- (arrival{name, conn, err}); err != nil {
					return
				}
			}
		}()
	}
	dial := func(want string) net.Conn {
		t.Helper()
		client, err := net.Dial("tcp", inner.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		defer client.Close()
		a := <-arrivals
		if a.at != want || a.err != nil {
			t.Fatalf("the connection went to %s (%v), want %s", a.at, a.err, want)
		}
		return a.conn
	}
	held := dial("first")
	dial("rest").Close()
	dial("rest").Close()
	held.Close()
	dial("first").Close()
	rest.Close()
	for range 2 {
		if a := <-arrivals; !errors.Is(a.err, net.ErrClosed) {
			t.Errorf("after the close, %s gives %v", a.at, a.err)
		}
	}
}
