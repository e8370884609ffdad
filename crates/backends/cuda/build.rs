//! Embeds the kernels, and builds them for the simulator.

#[path = "../cuda-driver/embed.rs"]
mod embed;

fn main() {
    embed::kernels("kernels", "kernels");
}
