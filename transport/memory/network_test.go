package memory_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"testing"
	"testing/synctest"

	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/memory"
)

func ExampleNetwork_Cut() {
	network := memory.NewNetwork()
	a, err := network.Listen("a")
	if err != nil {
		log.Fatal(err)
	}
	defer a.Close()
	network.Cut("a", "b")
	_, err = a.Dial(context.Background(), "b", transport.Control)
	fmt.Println(err)
	// Output: dial b: the link is cut
}

func TestCutHoldsOneDirectionUntilHealed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := memory.NewNetwork()
		a, _ := network.Listen("a")
		b, _ := network.Listen("b")
		if _, err := network.Listen("a"); err == nil {
			t.Error("listened twice on one address")
		}
		x, _ := a.Dial(t.Context(), "b", transport.Log)
		y, _ := b.Accept(t.Context())
		network.Cut("a", "b")
		if _, err := b.Dial(t.Context(), "a", transport.Log); err == nil {
			t.Error("a handshake crossed a cut")
		}

		_, _ = y.Write([]byte{7})
		if n, err := x.Read(make([]byte, 8)); n != 1 || err != nil {
			t.Errorf("the open direction gave %d, %v", n, err)
		}
		got := make(chan []byte, 1)
		go func() {
			data, _ := io.ReadAll(y)
			got <- data
		}()
		_, _ = x.Write([]byte("held"))
		x.Close()
		synctest.Wait()
		if _, err := y.Write([]byte{7}); err != nil || len(got) != 0 {
			t.Errorf("news of the close crossed the cut: %v", err)
		}
		network.Heal("a", "b")
		if data := <-got; string(data) != "held" {
			t.Errorf("got %q after healing", data)
		}
	})
}
