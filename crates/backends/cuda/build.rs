#[path = "../cuda-driver/embed.rs"]
mod embed;

fn main() {
    embed::kernels("kernels", "kernels");
}
